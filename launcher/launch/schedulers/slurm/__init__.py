"""The Slurm scheduler. Every Slurm command that the launcher runs is in this folder."""
