"""The starters that work under any scheduler: mpirun, and plain processes on this machine.

A starter runs one command once for each rank. LAUNCHER_VIA tells rank.sh which variable holds the rank's number.
"""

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
    """Return `mpich` if mpirun is Hydra (MPICH, Intel MPI), and otherwise `openmpi`, even if there is no mpirun."""
    version = subprocess.getoutput("mpirun --version") if shutil.which("mpirun") else ""
    return "mpich" if "HYDRA" in version or "Intel" in version else "openmpi"


def local_commands(rank: Command, job: Job) -> list[Command]:
    """Return a copy of the command `rank` for each rank of a job on one node, with the rank's number set."""
    numbers = map(str, range(job.resources.ranks))
    return [replace(rank, env=rank.env | {"LAUNCHER_VIA": "local", "RANK": n, "LOCAL_RANK": n}) for n in numbers]


def mpirun_commands(rank: Command, job: Job) -> list[Command]:
    """Return the one mpirun command that starts the command `rank` once for each rank of `job`."""
    kind, resources = mpirun_kind(), job.resources
    env = rank.env | {"LAUNCHER_VIA": kind}
    if kind == "mpich":
        # Hydra copies its own environment over each node's, and every failure would be blamed on this node.
        mpirun = ["env", "-u", "SLURMD_NODENAME", "mpirun", "-ppn", str(resources.local_ranks)]
    else:
        # By default Open MPI binds a rank to one core, with all its loader workers.
        mpirun = ["mpirun", "--map-by", f"ppr:{resources.local_ranks}:node", "--bind-to", "none", "--oversubscribe"]
        # By default Open MPI kills the ranks one second after the scheduler's SIGTERM, before they can save.
        mpirun += ["--mca", "odls_base_sigkill_timeout", str(round(job.launch.stop_timeout))]
        mpirun += ["--allow-run-as-root"] if os.getuid() == 0 else []
        mpirun += [word for name in (*env, *job.pass_env) for word in ("-x", name)]
    # The rank's command is passed as one word, because mpirun would interpret a `:` or an `--mca` among its arguments.
    argv = (*mpirun, "-np", str(resources.ranks), "/bin/sh", "-c", f"exec {shlex.join(rank.argv)}")
    return [replace(rank, argv=argv, env=env)]
