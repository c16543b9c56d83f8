"""How runs are described to people. Standard output is kept for a command's answer."""

import shlex
import sys

from launcher.runs import files
from launcher.runs.directory import Attempt, RunDirectory, Submission
from launcher.runs.state import Status

LOG_LINES = 15


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def say_notices(submission: Submission) -> None:
    for event in submission.events():
        if event["event"] == "notice":
            say(event["message"])


def command_for(verb: str, run: RunDirectory) -> str:
    return f"python -m launcher {verb} {shlex.quote(str(run.path))}"


def headline(status: Status) -> str:
    steps = f" at step {status.step} of {status.total_steps}" if status.total_steps else ""
    return f"{status.name}: {status.state}{steps}{f': {status.reason}' if status.reason else ''}"


def failure_log(run: RunDirectory) -> list[str]:
    """The end of the log that most likely explains a failed run."""
    submission = run.last_submission()
    log = submission.log
    for event in submission.events():
        if event["event"] in ("attempt_started", "attempt_ended"):
            attempt, rank = Attempt(run, event["attempt"]), event.get("rank", 0)
            log = attempt.starter_log if rank is None else attempt.log(rank)
    lines = files.last_lines(log, LOG_LINES)
    return [f"The end of {log}:", *(f"  {line}" for line in lines)] if lines else []
