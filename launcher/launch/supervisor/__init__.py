"""The supervisor, which starts the ranks inside an allocation, watches them and restarts them."""
