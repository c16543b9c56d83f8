"""The variables that a new job must not inherit when it is submitted from inside another job or a rank."""

from collections.abc import Iterable

from launcher.spec.conflicts import RANK_VARIABLES

JOB_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_", "PMI_", "PMIX_", "OMPI_COMM_", "TORCHELASTIC_", "LAUNCHER_")
RANK_NAMES = (*RANK_VARIABLES, "GROUP_RANK", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT")
# These variables are inherited, because they say how to reach Slurm and not which job this is.
SITE_NAMES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS", "SLURM_MPI_TYPE")


def enclosing_job_variables(names: Iterable[str]) -> list[str]:
    """Return those of the variables `names` that describe the job or the rank that this process runs in."""
    return sorted(name for name in set(names) - set(SITE_NAMES) if name.startswith(JOB_PREFIXES) or name in RANK_NAMES)
