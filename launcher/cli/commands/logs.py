"""`launcher logs`."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from launcher.cli.arguments import AttemptNumber, RunName
from launcher.cli.output.printing import say, short
from launcher.errors import RequestError
from launcher.launch import control
from launcher.runs.directory import Attempt, RunDirectory
from launcher.runs.failures.explanation import explain
from launcher.runs.log_reader import LogReader
from launcher.runs.lookup import find_run
from launcher.runs.state import ACTIVE


def logs(
    run: RunName,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on printing until the run ends.")] = False,
    rank: Annotated[str | None, typer.Option(metavar="N|all", help="Default: the one that failed, else 0.")] = None,
    attempt: AttemptNumber = None,
    tail: Annotated[int | None, typer.Option("--tail", "-n", min=0, metavar="N", help="Only the last lines.")] = None,
    supervisor: Annotated[bool, typer.Option("--supervisor", help="What setup, Slurm and srun printed.")] = False,
) -> None:
    """Print a rank's log."""
    directory, rank = find_run(run), rank and rank.lower()
    status, last = control.status(directory), directory.last_attempt().number
    if rank not in (None, "all") and not str(rank).isdecimal():
        raise RequestError(f"--rank is {rank!r}, but must be a rank's number, or all.")
    if attempt and attempt > last:
        raise RequestError(
            f"{short(directory.path)} has had {last} attempt(s). Give one of those, or leave out --attempt."
        )
    if rank is None and status.state == "failed" and not attempt:
        found = explain(directory, status)
        rank, supervisor = str(found.rank or 0), supervisor or found.cause == "setup"
    readers: dict[Path, LogReader] = {}

    def print_news(tail: int | None) -> None:
        numbers = [attempt] if attempt else range(last, directory.last_attempt().number + 1)
        for number in numbers:
            for path, label in _files(directory, Attempt(directory, number), rank or "0", supervisor):
                if path not in readers and path.exists():
                    say(f"==> {short(path)}")
                    readers[path] = LogReader(path, label.encode(), tail)
                sys.stdout.buffer.writelines(readers[path].news(whole_lines=follow) if path in readers else ())
                sys.stdout.buffer.flush()

    print_news(tail)
    if follow:
        for _ in control.watch(directory):
            print_news(None)
            if attempt and Attempt(directory, attempt).is_superseded():
                break
        follow = False
        print_news(None)
    if readers:
        return
    if rank not in (None, "all", "0") and last and status.state not in ACTIVE:
        raise RequestError(
            f"Attempt {attempt or last} has no log of rank {rank}. `--rank all` shows those that it has."
        )
    say(f"There is no log yet: the run is {status.state}.")


def _files(run: RunDirectory, attempt: Attempt, rank: str, supervisor: bool) -> Iterator[tuple[Path, str]]:
    """Each with what to put before its lines."""
    if supervisor:
        yield from ((run.last_submission().log, ""), (attempt.starter_log, ""))
    elif rank == "all":
        yield from ((attempt.log(number), f"[{number}] ") for number in attempt.logged_ranks())
    else:
        yield attempt.log(int(rank)), ""
