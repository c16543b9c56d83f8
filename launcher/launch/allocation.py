"""The nodes that a supervisor has to work with."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass

from launcher.cpus import usable_cpus
from launcher.launch.schedulers.slurm import commands as scheduler
from launcher.runs.owner import this_job_id
from launcher.spec.job import Job


@dataclass(frozen=True)
class Machine:
    has_slurm: bool
    gpus: int
    cpus: int

    @classmethod
    def here(cls, job: Job) -> "Machine":
        # Counting can take a second, so it is done only for a job that asks for GPUs.
        gpus = _gpus((os.environ | job.env).get("CUDA_VISIBLE_DEVICES")) if job.resources.gpus_per_node else 0
        return cls(shutil.which("sbatch") is not None, gpus, usable_cpus())


def _gpus(visible: str | None) -> int:
    if not shutil.which("nvidia-smi"):
        return 0
    listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True, check=False).stdout
    present = sum(line.startswith("GPU ") for line in listing.splitlines())
    if visible is None:
        return present
    return min(present, sum(name.strip() not in ("", "-1", "NoDevFiles") for name in visible.split(",")))


@dataclass(frozen=True)
class Allocation:
    job_id: str | None  # None on this machine alone
    hosts: list[str]
    gpus_per_node: int
    cpus_per_node: int

    @property
    def nodes(self) -> int:
        return len(self.hosts)

    @classmethod
    def local(cls, machine: Machine) -> "Allocation":
        return cls(None, ["127.0.0.1"], machine.gpus, machine.cpus)

    @classmethod
    def requested(cls, job: Job) -> "Allocation":
        """What Slurm will grant, with stand-ins for the names that it has yet to choose."""
        asked = job.resources
        hosts = [f"NODE_{number + 1}" for number in range(asked.nodes)]
        return cls("JOB_ID", hosts, asked.gpus_per_node, asked.local_ranks * asked.slurm_cpus)

    @classmethod
    def found(cls, job: Job) -> "Allocation":
        job_id = this_job_id()
        if job_id is None or job.launch.executor == "local":
            return cls.local(Machine.here(job))
        hosts = scheduler.host_names(os.environ["SLURM_JOB_NODELIST"])
        cpus = min(map(int, re.findall(r"(?:^|,)(\d+)", os.environ["SLURM_JOB_CPUS_PER_NODE"])))  # like 72(x2),36
        # The shell of an salloc is not on a node, and is not told about GPUs: there the job is believed.
        unseen = 0 if "SLURMD_NODENAME" in os.environ else job.resources.gpus_per_node
        return cls(job_id, hosts, int(os.environ.get("SLURM_GPUS_ON_NODE", unseen)), cpus)
