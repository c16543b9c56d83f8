"""The ways of starting one command on every rank. Each tells rank.sh, in LAUNCHER_VIA, where to find its number."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import replace

from launcher.launch.allocation import Allocation
from launcher.launch.command import Command
from launcher.spec.job import Job


def starter_for(job: Job, on_slurm: bool) -> str:
    """`local`, `srun` or `mpirun`."""
    if job.launch.via == "mpirun":
        return "mpirun"
    if on_slurm:
        return "srun"
    return "mpirun" if job.backend == "horovod" and job.resources.ranks > 1 else "local"


def srun_mpi(job: Job) -> str | None:
    return job.launch.mpi or ("pmix" if job.backend == "horovod" else None)


def mpirun_kind() -> str:
    """`openmpi`, or `mpich` for all that start with Hydra. A dry run without an mpirun is shown Open MPI's flags."""
    version = subprocess.getoutput("mpirun --version") if shutil.which("mpirun") else ""
    return "mpich" if "HYDRA" in version or "Intel" in version else "openmpi"


def _here(rank: Command, job: Job, allocation: Allocation, flags: list[str]) -> list[Command]:
    numbers = map(str, range(job.resources.ranks))
    return [replace(rank, env=rank.env | {"LAUNCHER_VIA": "local", "RANK": n, "LOCAL_RANK": n}) for n in numbers]


def _srun(rank: Command, job: Job, allocation: Allocation, flags: list[str]) -> list[Command]:
    resources = job.resources
    mpi = srun_mpi(job)
    own = [
        f"--nodes={resources.nodes}",
        f"--ntasks={resources.ranks}",
        f"--ntasks-per-node={resources.local_ranks}",
        "--distribution=block",
        # Since Slurm 22.05, srun does not inherit --cpus-per-task from sbatch.
        f"--cpus-per-task={rank.env['LAUNCHER_CPUS']}",
        *(["--overcommit"] if resources.local_ranks > allocation.cpus_per_node else []),
        "--overlap",  # the supervisor may itself be in a step, such as an interactive shell
        "--kill-on-bad-exit=1",
        "--wait=0",  # a site's WaitTime would kill the ranks that outlast the first
        "--export=ALL",
        *([f"--mpi={mpi}"] if mpi else []),
    ]
    return [replace(rank, argv=("srun", *own, *flags, *rank.argv), env=rank.env | {"LAUNCHER_VIA": "srun"})]


def _mpirun(rank: Command, job: Job, allocation: Allocation, flags: list[str]) -> list[Command]:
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


# Given one rank's command, and the flags that a container runtime has for srun.
STARTERS: dict[str, Callable[[Command, Job, Allocation, list[str]], list[Command]]] = {
    "local": _here,
    "srun": _srun,
    "mpirun": _mpirun,
}
