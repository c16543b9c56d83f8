"""The nodes that a supervisor has to work with."""

import os
import shutil
import subprocess
from dataclasses import dataclass

from launcher.cpus import usable_cpus
from launcher.spec.job import Job


@dataclass(frozen=True)
class Machine:
    gpus: int
    cpus: int

    @classmethod
    def here(cls, job: Job) -> "Machine":
        # Counting can take a second, so it is done only for a job that asks for GPUs.
        gpus = _gpus((os.environ | job.env).get("CUDA_VISIBLE_DEVICES")) if job.resources.gpus_per_node else 0
        return cls(gpus, usable_cpus())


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
    this_host: str | None = None  # the scheduler's name for the node that the supervisor runs on

    @property
    def nodes(self) -> int:
        return len(self.hosts)

    @classmethod
    def local(cls, machine: Machine) -> "Allocation":
        return cls(None, ["127.0.0.1"], machine.gpus, machine.cpus)
