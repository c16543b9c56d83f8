"""The command line: `commands/` has a file for each command, and `output/` has what several commands print."""
