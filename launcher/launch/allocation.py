"""The nodes that a supervisor has to work with."""

import os
import re
from dataclasses import dataclass

from launcher.launch import scheduler
from launcher.launch.machine import Machine
from launcher.runs.owner import this_job_id
from launcher.spec.job import Job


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
