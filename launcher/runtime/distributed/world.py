"""This process's place among the ranks, from the variables of whatever started it."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from launcher.cpus import quotas_here, usable_cpus
from launcher.errors import RequestError

PORTS = range(20000, 32000)


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    master: tuple[str, int] | None = None  # where the ranks meet. Under a bare mpirun, MPI has to tell them

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    @property
    def cpus(self) -> int:
        """What the supervisor gave this rank, or else its share of the machine."""
        machine = min([os.cpu_count() or 1, *quotas_here()])
        return max(1, min(usable_cpus(), int(os.environ.get("LAUNCHER_CPUS", machine // self.local_size))))


def find_world(env: Mapping[str, str]) -> World:
    """The innermost starter wins: torchrun runs under srun or mpirun, and mpirun's daemons are srun's tasks."""

    def numbers(*names: str) -> list[int]:
        return [int(env[name]) for name in names]

    has_master = "MASTER_ADDR" in env and "MASTER_PORT" in env
    master = (env["MASTER_ADDR"], int(env["MASTER_PORT"])) if has_master else None
    if "RANK" in env and "WORLD_SIZE" in env:
        rank, size = numbers("RANK", "WORLD_SIZE")
        if master is None and size > 1:
            raise RequestError("RANK and WORLD_SIZE are set, but not MASTER_ADDR and MASTER_PORT. Set all, or none.")
        return World(rank, size, int(env.get("LOCAL_RANK", rank)), int(env.get("LOCAL_WORLD_SIZE", size)), master)
    if "OMPI_COMM_WORLD_SIZE" in env:
        names = [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
    elif "MPI_LOCALRANKID" in env:
        names = ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"]
    elif "SLURM_STEP_NUM_TASKS" in env:  # a batch script has SLURM_NTASKS too, but is one process
        rank, size, local_rank, node = numbers("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_NODEID")
        counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])  # like 8(x3),4
        local_size = [int(tasks) for tasks, nodes in counts for _ in range(int(nodes or 1))][node]
        job, step = numbers("SLURM_JOB_ID", "SLURM_STEP_ID")
        own = (first_host(env["SLURM_STEP_NODELIST"]), PORTS[(job * 101 + step) % len(PORTS)])
        return World(rank, size, local_rank, local_size, master or own)
    else:
        return World()
    rank, size, local_rank, local_size = numbers(*names)
    return World(rank, size, local_rank, local_size, master)


def first_host(host_list: str) -> str:
    """Of a list like `a[01-03,07],b5`. An image has no scontrol to ask."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", host_list).partition(",")[0]
