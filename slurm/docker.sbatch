#!/bin/bash
# Runs a job in Docker: in its container.image, or else in launcher:latest, which each node must have.
#
#   sbatch [--nodes=4 --gpus-per-node=8 ...] slurm/docker.sbatch JOB [KEY=VALUE...] [--run-dir DIR]
#
# This header decides the allocation, and the job is fitted to it. Submit from the environment that has the launcher.
#SBATCH --job-name=launcher
#SBATCH --nodes=2
#SBATCH --gpus-per-node=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --open-mode=append

exec "${PYTHON:-python3}" -m launcher run "$@" container.runtime=docker
