"""What the commands print: tables, progress bars, and the live output of `--wait`."""
