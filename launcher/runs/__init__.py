"""Reading and writing the run directory, which holds all of a run's state."""
