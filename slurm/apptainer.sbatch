#!/bin/bash
# Runs a job in Apptainer. The image is the job's container.image, or else ./launcher.sif.
#
#   sbatch [--nodes=4 --gpus-per-node=8 ...] slurm/apptainer.sbatch JOB [KEY=VALUE...] [--run-dir DIR]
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
# module load apptainer
exec "${PYTHON:-python3}" -m launcher run "${1:?give a job file}" container.runtime=apptainer "${@:2}"
