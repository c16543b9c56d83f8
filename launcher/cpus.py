"""How many CPUs this process can really use."""

import math
import os
from contextlib import suppress
from pathlib import Path


def usable_cpus() -> int:
    """Return the number of CPUs that this process may use.

    Slurm and mpirun limit CPUs by affinity. Docker and Kubernetes use a cgroup quota, which affinity does not show.
    """
    by_affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([by_affinity, *cpu_quotas()])


def cpu_quotas() -> list[int]:
    """Return the cgroup quotas that apply to this process, in CPUs. The list is empty if there are none."""
    membership = Path("/proc/self/cgroup")
    return read_cpu_quotas(membership.read_text(), Path("/sys/fs/cgroup")) if membership.exists() else []


def read_cpu_quotas(membership: str, cgroup_root: Path) -> list[int]:
    """Return the quotas of a process's cgroup (v1 or v2) and of its ancestors, rounded up to whole CPUs.

    `membership` is the text of /proc/PID/cgroup, and `cgroup_root` is where the cgroup file systems are mounted.
    """
    quotas = []
    for _, controllers, name in (line.split(":", 2) for line in membership.splitlines()):
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Only cgroup v1 lists controllers.
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for group in (innermost := Path(name.lstrip("/")), *innermost.parents):
            with suppress(OSError, ValueError):  # A group with no limit lacks the files, or has "max" in them.
                text = " ".join((cgroup_root / controllers / group / file).read_text() for file in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    quotas.append(math.ceil(quota / period))
    return quotas
