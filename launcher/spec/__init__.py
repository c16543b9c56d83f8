"""The job file: typed options, loading and overrides."""
