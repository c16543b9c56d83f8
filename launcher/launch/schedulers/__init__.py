"""The schedulers that can run a job."""
