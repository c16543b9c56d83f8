"""The sections of a job file. The docstring under each option is its help in the job reference."""
