"""Submitting jobs, and starting, watching and stopping their ranks. Nothing here imports torch."""
