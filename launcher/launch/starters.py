"""The ways of starting one command on every rank. Each tells rank.sh, in LAUNCHER_VIA, where to find its number."""

import os
import shlex
import shutil
import subprocess
from dataclasses import replace

from launcher.launch.command import Command
from launcher.spec.job import Job


def uses_mpirun(job: Job) -> bool:
    """Return whether mpirun starts the ranks, in place of the scheduler's own starter."""
    is_local_horovod = job.launch.executor == "local" and job.backend == "horovod" and job.resources.ranks > 1
    return job.launch.via == "mpirun" or is_local_horovod


def mpirun_kind() -> str:
    """`openmpi`, or `mpich` for all that start with Hydra. A dry run without an mpirun is shown Open MPI's flags."""
    version = subprocess.getoutput("mpirun --version") if shutil.which("mpirun") else ""
    return "mpich" if "HYDRA" in version or "Intel" in version else "openmpi"


def local_commands(rank: Command, job: Job) -> list[Command]:
    numbers = map(str, range(job.resources.ranks))
    return [replace(rank, env=rank.env | {"LAUNCHER_VIA": "local", "RANK": n, "LOCAL_RANK": n}) for n in numbers]


def mpirun_commands(rank: Command, job: Job) -> list[Command]:
    kind, resources = mpirun_kind(), job.resources
    env = rank.env | {"LAUNCHER_VIA": kind}
    if kind == "mpich":
        # Hydra copies its own environment over each node's, and every failure would be blamed on this one.
        own = ["env", "-u", "SLURMD_NODENAME", "mpirun", "-ppn", str(resources.local_ranks)]
    else:
        # By default Open MPI binds a rank to one core, with all its loader workers.
        own = ["mpirun", "--map-by", f"ppr:{resources.local_ranks}:node", "--bind-to", "none", "--oversubscribe"]
        # On Slurm's TERM it would give the ranks one second.
        own += ["--mca", "odls_base_sigkill_timeout", str(round(job.launch.stop_timeout))]
        own += ["--allow-run-as-root"] * (os.getuid() == 0) + [
            word for name in (*env, *job.pass_env) for word in ("-x", name)
        ]
    # As one word, because mpirun takes a `:` or an `--mca` among the program's arguments as its own.
    argv = (*own, "-np", str(resources.ranks), "/bin/sh", "-c", f"exec {shlex.join(rank.argv)}")
    return [replace(rank, argv=argv, env=env)]
