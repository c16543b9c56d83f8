#!/bin/bash
# Runs a job in Apptainer: in its container.image, or else in ./launcher.sif.
#
#   sbatch [--nodes=4 --gpus-per-node=8 ...] slurm/apptainer.sbatch JOB [KEY=VALUE...] [--run-dir DIR]
#
# This header decides the allocation, and the job is fitted to it. Submit from the environment that has the launcher.
#SBATCH --job-name=launcher
#SBATCH --nodes=2
#SBATCH --gpus-per-node=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --open-mode=append

# module load apptainer
exec "${PYTHON:-python3}" -m launcher run "$@" container.runtime=apptainer
