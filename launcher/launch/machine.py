"""What this machine has, found without torch."""

import os
import shutil
import subprocess
from dataclasses import dataclass


@dataclass(frozen=True)
class Machine:
    has_slurm: bool
    gpus: int
    cpus: int

    @classmethod
    def here(cls, count_gpus: bool) -> "Machine":
        """Counting GPUs can take a second, so it is done only for a job that asks for some."""
        cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return cls(shutil.which("sbatch") is not None, _gpus() if count_gpus else 0, cpus)


def _gpus() -> int:
    if not shutil.which("nvidia-smi"):
        return 0
    listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True, check=False).stdout
    present = sum(line.startswith("GPU ") for line in listing.splitlines())
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return present
    return min(present, sum(name.strip() not in ("", "-1", "NoDevFiles") for name in visible.split(",")))
