"""What a new job must not inherit from the job, or the rank, that it is submitted from."""

from collections.abc import Iterable

from launcher.spec.conflicts import RANK_VARIABLES

OF_A_JOB = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_", "PMI_", "PMIX_", "OMPI_COMM_", "TORCHELASTIC_", "LAUNCHER_")
OF_A_RANK = (*RANK_VARIABLES, "GROUP_RANK", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT")
# These say how to reach Slurm, not which job this is.
OF_THE_SITE = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS", "SLURM_MPI_TYPE")


def inherited_from_a_job(names: Iterable[str]) -> list[str]:
    return sorted(
        name for name in names if (name.startswith(OF_A_JOB) or name in OF_A_RANK) and name not in OF_THE_SITE
    )
