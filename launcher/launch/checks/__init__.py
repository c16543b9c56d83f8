"""The checks that find mistakes in a job before it is queued."""
