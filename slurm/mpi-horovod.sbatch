#!/bin/bash
# Runs a job with Horovod, started by mpirun.
#
#   sbatch [--nodes=4 --gpus-per-node=8 ...] slurm/mpi-horovod.sbatch JOB [KEY=VALUE...] [--run-dir DIR]
#
# This header decides the allocation, and the job is fitted to it. Submit from the environment that has the launcher.
#SBATCH --job-name=launcher
#SBATCH --nodes=2
#SBATCH --gpus-per-node=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --open-mode=append

# module load openmpi
exec "${PYTHON:-python3}" -m launcher run "$@" backend=horovod launch.via=mpirun
