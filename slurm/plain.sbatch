#!/bin/bash
# Runs a job as its file describes it, started by srun.
#
#   sbatch [--nodes=4 --gpus-per-node=8 ...] slurm/plain.sbatch JOB [KEY=VALUE...] [--run-dir DIR]
#
# This header decides the allocation, and the job is fitted to it. Submit from the environment that has the launcher.
#SBATCH --job-name=launcher
#SBATCH --nodes=2
#SBATCH --gpus-per-node=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --open-mode=append

exec "${PYTHON:-python3}" -m launcher run "$@"
