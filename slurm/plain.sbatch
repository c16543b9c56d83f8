#!/bin/bash
# Runs a job as its file describes it, and starts the ranks with srun.
#
#   sbatch [--nodes=4 --gpus-per-node=8 ...] slurm/plain.sbatch JOB [KEY=VALUE...] [--run-dir DIR]
#
# The #SBATCH lines below, or your flags, decide the allocation. The job uses all nodes of the allocation. On each node
# it uses the GPUs and ranks that the job file asks for, or fewer if the allocation has fewer GPUs. Submit from the
# Python environment in which launcher is installed.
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

# Ignore the time limit's warning until the supervisor listens for it. Otherwise the warning would kill the job.
trap '' USR2
exec "${PYTHON:-python3}" -m launcher run "$@"
