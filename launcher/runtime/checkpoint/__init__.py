"""Saving and restoring the state of training."""
