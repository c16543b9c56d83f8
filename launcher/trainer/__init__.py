"""Assembles one rank to train, evaluate or export."""
