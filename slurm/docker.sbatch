#!/bin/bash
# Runs a job in Docker: in its container.image, or else in launcher:latest, which each node must have.
#
#   sbatch [--nodes=4 --gpus-per-node=8 ...] slurm/docker.sbatch JOB [KEY=VALUE...] [--run-dir DIR]
#
# This header decides the allocation. The job uses all its nodes, and on each the GPUs and ranks that the job file asks
# for, as far as they are there. Submit from the environment that has the launcher.
#SBATCH --job-name=launcher
#SBATCH --nodes=2
#SBATCH --gpus-per-node=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --open-mode=append
# Warn the supervisor of the time limit, so that the run saves and is requeued.
#SBATCH --signal=B:USR2@150
#SBATCH --requeue

trap '' USR2
exec "${PYTHON:-python3}" -m launcher run "${1:?give a job file}" container.runtime=docker "${@:2}"
