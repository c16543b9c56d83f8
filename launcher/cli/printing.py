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
    logs = [submission.log]
    for event in submission.events():
        if event["event"] == "attempt_started":
            logs[1:] = [Attempt(run, event["attempt"]).starter_log, Attempt(run, event["attempt"]).log(0)]
        elif event["event"] == "attempt_ended":
            logs[2:] = [] if event["rank"] is None else [Attempt(run, event["attempt"]).log(event["rank"])]
    for log in reversed(logs):
        if lines := files.last_lines(log, LOG_LINES):
            return [f"The end of {log}:", *(f"  {line}" for line in lines)]
    return []
