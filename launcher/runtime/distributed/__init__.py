"""Communication between ranks: finding each other, choosing devices, and collectives."""
