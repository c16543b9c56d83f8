"""Hooks, which add work to each training step without changing the loop."""
