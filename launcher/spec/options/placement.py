"""The options that say where a job runs."""

from typing import TYPE_CHECKING, Annotated, Literal

from launcher.spec.options.fields import (
    AnyCase,
    Count,
    Line,
    Megabytes,
    Minutes,
    NullsCleared,
    Seconds,
    Section,
    Whole,
    absolute,
    from_text,
)

CPUS_PER_GPU = 4
# The choices of `launch.executor`. They are given by name so that only the one in use is imported.
SCHEDULERS = {
    "local": "launcher.launch.schedulers.local:LocalScheduler",
    "slurm": "launcher.launch.schedulers.slurm.scheduler:SlurmScheduler",
}
if TYPE_CHECKING:
    SchedulerName = str
else:
    SchedulerName = Literal[("auto", *SCHEDULERS)]


class Resources(Section):
    nodes: Count = 1
    """Machines to run on."""
    gpus_per_node: Whole = 0
    """GPUs on each."""
    gpu_type: Line | None = None
    """The GPU model, by the cluster's name for it, such as `h100`."""
    ranks_per_node: Count | None = None
    """Processes on each node. Default: one per GPU, else one."""
    cpus_per_rank: Count | None = None
    """CPUs for a rank and its loader. Default on Slurm: 4 with GPUs, else 1. Elsewhere the ranks share the machine."""
    memory_per_node: Megabytes | None = None
    """Such as `480G`; `0` is all of it. Default: the cluster's."""
    time: Minutes | None = None
    """Slurm's limit for one allocation: `12:00:00`, `2-12`, `90` (minutes), `90m`, `4h`. Default: the partition's."""

    @property
    def local_ranks(self) -> int:
        return self.ranks_per_node or self.gpus_per_node or 1

    @property
    def ranks(self) -> int:
        return self.nodes * self.local_ranks

    @property
    def slurm_cpus(self) -> int:
        return self.cpus_per_rank or (CPUS_PER_GPU if self.gpus_per_node else 1)


class Slurm(Section):
    partition: Line | None = None
    """The queue. Default: the cluster's."""
    account: Line | None = None
    """The account to charge."""
    gpu_flag: Annotated[Literal["gpus-per-node", "gres"], AnyCase] = "gpus-per-node"
    """The sbatch option that asks for GPUs. Some clusters take only `gres`."""
    options: Annotated[dict[str, Line], NullsCleared] = {}
    """Any other sbatch option by its long name: `{mail-type: END, exclusive: true}`."""


class Launch(Section):
    executor: Annotated[SchedulerName, AnyCase] = "auto"
    """`auto` is Slurm where `sbatch` exists, and this machine elsewhere."""
    via: Annotated[Literal["auto", "srun", "mpirun"], AnyCase] = "auto"
    """What starts the ranks. `auto` is `srun` on Slurm; elsewhere the supervisor itself, or `mpirun` for Horovod."""
    mpi: Line | None = None
    """srun's `--mpi`, such as `pmix`. Default: `pmix` for Horovod, else the site's."""
    max_restarts: Whole = 3
    """Retries of failures in a row with no new checkpoint between them. Preemptions and time limits are free."""
    hang_timeout: Seconds | None = 900
    """After this long without progress, the ranks' stacks are dumped and the run restarts."""
    stop_timeout: Seconds = 120
    """How long the ranks have to save once they are told to stop. The time limit's warning comes this much earlier."""
    resumable: bool = False
    """Your `command` continues from its own checkpoints, so it may be restarted and requeued."""
    python: Annotated[str, from_text(lambda text: absolute(text) if "/" in text else text)] | None = None
    """The ranks' Python: a path, or a name on `PATH` after `setup`. Default: the image's, else the one that submits."""
