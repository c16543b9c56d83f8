"""`launcher logs`."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Option

from launcher.cli.arguments import AttemptNumber, RunName
from launcher.cli.output.printing import say, short_path
from launcher.errors import RequestError
from launcher.launch import control
from launcher.runs.directory import Attempt, RunDirectory
from launcher.runs.failures.explanation import explain
from launcher.runs.log_reader import LogReader
from launcher.runs.lookup import find_run
from launcher.runs.state import ACTIVE_STATES


def logs(
    run: RunName,
    follow: Annotated[bool, Option("--follow", "-f", help="Keep printing new lines until the run ends.")] = False,
    rank: Annotated[
        str | None, Option(metavar="N|all", help="The rank whose log to print. Default: the rank that failed, or 0.")
    ] = None,
    attempt: AttemptNumber = None,
    tail: Annotated[int | None, Option("--tail", "-n", min=0, metavar="N", help="Print only the last N lines.")] = None,
    supervisor: Annotated[bool, Option("--supervisor", help="Print the output of setup, Slurm and srun.")] = False,
) -> None:
    """Print a rank's log."""
    directory, rank = find_run(run), rank and rank.lower()
    status, latest = control.status(directory), directory.last_attempt().number
    if rank not in (None, "all") and not str(rank).isdecimal():
        raise RequestError(f"--rank is {rank!r}, but must be a rank's number, or all.")
    if attempt and attempt > latest:
        advice = "Give one of those, or leave out --attempt."
        raise RequestError(f"{short_path(directory.path)} has had {latest} attempt(s). {advice}")
    if rank is None and status.state == "failed" and not attempt:
        failure = explain(directory, status)
        rank, supervisor = str(failure.rank or 0), supervisor or failure.cause == "setup"
    readers: dict[Path, LogReader] = {}

    def print_new_lines(tail: int | None, whole_lines: bool) -> None:
        """Print what the logs have gained. A log that is opened for the first time starts at its last `tail` lines."""
        numbers = [attempt] if attempt else range(latest, directory.last_attempt().number + 1)
        for number in numbers:
            for path, label in _log_files(directory, Attempt(directory, number), rank or "0", supervisor):
                if path not in readers and path.exists():
                    say(f"==> {short_path(path)}")
                    readers[path] = LogReader(path, label.encode(), tail)
                sys.stdout.buffer.writelines(readers[path].read_new(whole_lines) if path in readers else ())
                sys.stdout.buffer.flush()

    print_new_lines(tail, whole_lines=follow)
    if follow:
        for _ in control.watch(directory):
            print_new_lines(None, whole_lines=True)
            if attempt and Attempt(directory, attempt).is_superseded():
                break
        print_new_lines(None, whole_lines=False)
    if readers:
        return
    if rank not in (None, "all", "0") and latest and status.state not in ACTIVE_STATES:
        raise RequestError(f"Attempt {attempt or latest} has no log of rank {rank}. `--rank all` shows all its logs.")
    say(f"There is no log yet: the run is {status.state}.")


def _log_files(run: RunDirectory, attempt: Attempt, rank: str, supervisor: bool) -> Iterator[tuple[Path, str]]:
    """Yield the path of each log to print, with the prefix for its lines. `rank` is a number or `all`."""
    if supervisor:
        yield from ((run.last_submission().log, ""), (attempt.starter_log, ""))
    elif rank == "all":
        yield from ((attempt.log(number), f"[{number}] ") for number in attempt.logged_ranks())
    else:
        yield attempt.log(int(rank)), ""
