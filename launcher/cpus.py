"""How many CPUs this process can really use."""

import math
import os
from contextlib import suppress
from pathlib import Path


def usable_cpus() -> int:
    """Slurm and mpirun limit them by affinity. Docker and Kubernetes use a quota, which affinity does not show."""
    bound = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([bound, *quotas_here()])


def quotas_here() -> list[int]:
    membership = Path("/proc/self/cgroup")
    return quotas(membership.read_text(), Path("/sys/fs/cgroup")) if membership.exists() else []


def quotas(membership: str, mounted: Path) -> list[int]:
    """Of the process's control group and those above it, in either version."""
    found = []
    for _, controllers, name in (line.split(":", 2) for line in membership.splitlines()):
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for group in (own := Path(name.lstrip("/")), *own.parents):
            with suppress(OSError, ValueError):  # no limit there
                words = " ".join((mounted / controllers / group / file).read_text() for file in files).split()
                quota, period = map(int, words)
                found += [math.ceil(quota / period)] * (quota > 0)
    return found
