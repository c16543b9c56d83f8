"""`--wait`: a progress bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import typer

from launcher.cli.output.printing import command_for, explanation_lines, headline, job_label, print_notices, say
from launcher.launch import control
from launcher.runs import files
from launcher.runs.directory import Attempt, Submission
from launcher.runs.failures.explanation import explain
from launcher.runs.metrics import summary
from launcher.runs.state import ACTIVE, Status

Show = Callable[[Status, list[str]], None]


def announce(submission: Submission, wait: bool) -> None:
    """What `submit` and `resume` do once the run is on its way."""
    print(submission.run.path, flush=True)
    if job := job_label(submission):
        say(f"Submitted as {job}.")
    if wait:
        conclude(submission, follow(submission))
    else:
        print_notices(submission)
        say(f"See how it is doing with: {command_for('status', submission.run)}")


def conclude(submission: Submission, status: Status) -> None:
    say(headline(replace(status, reason=None) if status.state == "failed" else status))
    if status.state == "failed":
        say("\n".join(explanation_lines(explain(submission.run, status))))
    if status.state != "completed":
        if (submission.run.checkpoints / "latest").exists():
            say(f"Continue it with: {command_for('resume', submission.run)}")
        raise typer.Exit(1)


def follow(submission: Submission, seconds: float | None = None, metrics: bool = True, output: bool = True) -> Status:
    """Show the run until it ends, or for so many `seconds`."""
    run, news, began = submission.run, _News(submission, metrics, output), time.monotonic()
    try:
        with _bar() if sys.stdout.isatty() and sys.stderr.isatty() else _plain() as show:
            for status in control.watch(run):
                show(status, list(news.lines()))
                if seconds is not None and time.monotonic() - began > seconds:
                    break
    except KeyboardInterrupt:
        if job := job_label(submission):
            say(f"{job} goes on. To end it: {command_for('cancel', run)}")
            raise
        say("Stopping cleanly.")
        return control.cancel(run)
    return status


class _News:
    """The notices and metrics of a submission, or a command's output from rank 0, as they appear."""

    def __init__(self, submission: Submission, metrics: bool, output: bool) -> None:
        self.submission, self.run = submission, submission.run
        self.events = files.Tail(self.run.events)
        self.metrics = files.Tail(self.run.metrics) if metrics else None
        self.has_command = output and self.run.job().command is not None
        self.output: files.Tail | None = None
        self.since = float("inf")

    def lines(self) -> Iterator[str]:
        for event in files.parse_records(self.events.new_lines()):
            if event.get("submission", 0) < self.submission.number:
                continue
            if event["event"] == "notice":
                yield event["message"]
            elif event["event"] == "attempt_started":
                self.since = min(self.since, event["time"])
                if self.has_command:
                    self.output = files.Tail(Attempt(self.run, event["attempt"]).log(0))
        for record in files.parse_records(self.metrics.new_lines()) if self.metrics and not self.has_command else ():
            if record["time"] >= self.since:
                self.since = record["time"] + 1e-6
                yield summary(record)
        yield from (line.decode(errors="replace") for line in (self.output.new_lines() if self.output else ()))


def _phase(status: Status) -> str:
    return f"{status.state} ({status.reason})" if status.reason and status.state in ACTIVE else status.state


@contextmanager
def _plain() -> Iterator[Show]:
    said = None

    def show(status: Status, lines: list[str]) -> None:
        nonlocal said
        if status.state in ACTIVE and said != (said := _phase(status)):
            say(f"{status.name}: {said}")
        for line in lines:
            say(line)

    yield show


@contextmanager
def _bar() -> Iterator[Show]:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("", total=None)

        def show(status: Status, lines: list[str]) -> None:
            for line in lines:
                bar.console.out(line, highlight=False)
            description = f"{status.name}: {_phase(status)}"
            bar.update(task, description=description, completed=status.step, total=status.total_steps)

        yield show
