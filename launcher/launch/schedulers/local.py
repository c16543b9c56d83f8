"""The local executor: the supervisor as a detached process of this machine.

Run as a program, this starts runs one after another, in place of a scheduler.
"""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from launcher.launch import control
from launcher.launch.dependencies import Dependencies
from launcher.launch.environment import inherited_from_a_job
from launcher.launch.plan import Plan, Planned
from launcher.runs.directory import RunDirectory, Submission
from launcher.runs.owner import Owner


def render(plan: Plan) -> str:
    return "\n".join([plan.shebang, *plan.lines, ""])


def start(planned: Planned, after: Dependencies) -> None:
    if after.runs:
        return start_sweep([planned], after, 1)
    _forget(_supervisor(planned[1], planned[0].login))


def start_sweep(members: Sequence[Planned], after: Dependencies, at_once: int | None) -> None:
    """One at a time, whatever `at_once` is: each has been fitted to the whole machine."""
    starter = subprocess.Popen(
        [sys.executable, "-m", __name__],
        cwd=Path(__file__).parents[3],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    waits_for = f"waiting for {after.runs[0].name}" if after.runs else "its turn has not come"
    for _, submission in members:
        submission.set_owner(Owner.process(starter.pid, waits_for))
    line = [(str(submission.run.path), submission.number, plan.login) for plan, submission in members]
    assert starter.stdin is not None
    with starter.stdin:  # only now, so that it cannot hand a run on before it has been handed it
        starter.stdin.write(json.dumps([after.paths, line]).encode())
    _forget(starter)


def _supervisor(submission: Submission, login: bool) -> subprocess.Popen[bytes]:
    hidden = inherited_from_a_job(os.environ)
    with submission.log.open("ab") as log:
        process = subprocess.Popen(
            ["bash", *(["-l"] if login else []), submission.script],
            env={name: value for name, value in os.environ.items() if name not in hidden},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    submission.set_owner(Owner.process(process.pid))
    return process


def _forget(process: subprocess.Popen[bytes]) -> None:
    threading.Thread(target=process.wait, daemon=True).start()  # a long-lived caller collects no zombies


def _start_in_turn(after: list[str], line: list[tuple[str, int, bool]]) -> None:
    waiting = [(Submission(RunDirectory(Path(path)), number), login) for path, number, login in line]
    unmet = None
    for path in after:
        for status in control.watch(RunDirectory(Path(path))):  # noqa: B007
            if all(submission.cancel_file.exists() for submission, _ in waiting):
                return
        if status.state != "completed":
            unmet = f"it was to follow {status.name}, which did not complete"
            break
    for submission, login in waiting:
        with suppress(FileNotFoundError):  # the user has removed that run
            if submission.cancel_file.exists():
                continue
            if unmet:
                submission.record("ended", state="cancelled", reason=unmet)
            else:
                _supervisor(submission, login).wait()


if __name__ == "__main__":
    _start_in_turn(*json.load(sys.stdin))
