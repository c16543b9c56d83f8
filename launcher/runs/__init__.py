"""The run directory, which is a run's only state."""
