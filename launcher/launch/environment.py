"""What a new job must not inherit from the job, or the rank, that it is submitted from."""

from collections.abc import Iterable

from launcher.spec.conflicts import RANK_VARIABLES

OF_A_JOB = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_", "PMI_", "PMIX_", "OMPI_COMM_", "TORCHELASTIC_", "LAUNCHER_")
OF_A_RANK = (*RANK_VARIABLES, "GROUP_RANK", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT")
# These say how to reach Slurm, not which job this is.
OF_THE_SITE = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS", "SLURM_MPI_TYPE")
# Slurm sets these in a job with GPUs, and leaves them alone in one without.
OF_ITS_GPUS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
# sbatch lets these variables win over the script's own header. Most are named after their option.
SBATCH_NAMES = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE"}


def inherited_from_a_job(names: Iterable[str]) -> list[str]:
    return sorted(
        name for name in names if (name.startswith(OF_A_JOB) or name in OF_A_RANK) and name not in OF_THE_SITE
    )


def hidden_from_sbatch(names: Iterable[str], options: Iterable[str]) -> list[str]:
    names = set(names)
    overriding = {f"SBATCH_{SBATCH_NAMES.get(option, option).upper().replace('-', '_')}" for option in options}
    gpus = OF_ITS_GPUS if "SLURM_JOB_ID" in names else ()
    return inherited_from_a_job(names) + sorted(names.intersection([*overriding, *gpus]))
