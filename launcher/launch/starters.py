"""The ways of starting one command on every rank."""

import re
import signal
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.launch.allocation import Allocation
from launcher.launch.command import Command
from launcher.spec.placement import Resources


@dataclass(frozen=True)
class Exit:
    """How the ranks ended: all with status 0, or with the first that did not."""

    status: int  # negative for a signal
    rank: int | None = None
    host: str | None = None

    def __str__(self) -> str:
        who = "the starter of the ranks" if self.rank is None else f"rank {self.rank}"
        how = f"exited with status {self.status}" if self.status >= 0 else f"was killed by signal {-self.status}"
        name = f" ({signal.strsignal(-self.status)})" if self.status < 0 else ""
        return f"{who}{f' on {self.host}' if self.host else ''} {how}{name}"


@dataclass(frozen=True)
class Starter:
    commands: Callable[[Command, Resources, Allocation, Path], list[Command]]
    # Given the index and status of the first of those commands to fail, and what they printed.
    explain: Callable[[int, int, str], Exit]


def _here(rank: Command, resources: Resources, allocation: Allocation, scripts: Path) -> list[Command]:
    numbers = map(str, range(resources.ranks))
    return [replace(rank, env=rank.env | {"LAUNCHER_VIA": "local", "RANK": n, "LOCAL_RANK": n}) for n in numbers]


def _srun(rank: Command, resources: Resources, allocation: Allocation, scripts: Path) -> list[Command]:
    flags = [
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
        f"--task-epilog={scripts / 'sweep.sh'}",
    ]
    return [replace(rank, argv=("srun", *flags, *rank.argv), env=rank.env | {"LAUNCHER_VIA": "srun"})]


def _srun_exit(index: int, status: int, output: str) -> Exit:
    """srun's own status is the highest of its tasks', but it reports each as it ends."""
    signals = {signal.strsignal(number): number for number in signal.valid_signals()}
    for host, task, how in re.findall(r"^srun: error: (\S+): tasks? (\d+)\S*: (.+)$", output, re.MULTILINE):
        if code := re.fullmatch(r"Exited with exit code (\d+)", how):
            return Exit(int(code[1]), int(task), host)
        number = signals.get(how.removesuffix(" (core dumped)"), signal.SIGKILL)
        return Exit(-int(number), int(task), host)
    return Exit(status)


STARTERS = {
    "local": Starter(_here, lambda index, status, output: Exit(status, index)),
    "srun": Starter(_srun, _srun_exit),
}


def starter_for(allocation: Allocation) -> Starter:
    return STARTERS["srun" if allocation.job_id else "local"]
