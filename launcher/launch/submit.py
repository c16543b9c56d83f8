"""Handing a new run, or one that has stopped, to an executor."""

import importlib
import os
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol, cast

from launcher.errors import RequestError
from launcher.launch import scheduler
from launcher.launch.allocation import Allocation
from launcher.launch.attempt import attempt_commands
from launcher.launch.containers.pulling import fetch_before_queueing
from launcher.launch.control import following_submission
from launcher.launch.environment import hidden_from_sbatch
from launcher.launch.fitting import place
from launcher.launch.machine import Machine
from launcher.launch.plan import Plan, plan
from launcher.launch.preflight import problems_with, refuse
from launcher.runs import files
from launcher.runs.creation import create_run, place_for
from launcher.runs.directory import Attempt, RunDirectory, Submission
from launcher.runs.owner import Owner
from launcher.runs.snapshot import Code, take_snapshot
from launcher.spec.changes import check_resumable
from launcher.spec.job import Job


class Executor(Protocol):
    def render(self, plan: Plan) -> str: ...

    def start(self, plan: Plan, submission: Submission) -> Owner: ...


# By name, because importing submitit is a fifth of a command's start-up.
EXECUTORS = {"slurm": "launcher.launch.sbatch", "local": "launcher.launch.detached"}


def _executor(job: Job) -> Executor:
    return cast(Executor, importlib.import_module(EXECUTORS[job.launch.executor]))


def submit_new(
    job: Job, notices: list[str], run_dir: Path | None, purpose: str = "train", code_of: RunDirectory | None = None
) -> Submission:
    """`job` has been placed, and `notices` say what that changed."""
    refuse(problems_with(job, ("val",) if purpose == "eval" else ("train", "val")))
    place_for(job, run_dir)  # an occupied directory is refused before a long pull
    fetch_before_queueing(job)
    run, about_code = create_run(job, run_dir, purpose, code_of)
    try:
        submission = Submission(run, 1)
        submission.claim(Owner.process(os.getpid()))
        _start(job, submission, notices + about_code)
    except RequestError:
        shutil.rmtree(run.path)  # it was never queued, and holds nothing of the user's
        raise
    return submission


def resume(run: RunDirectory, overrides: Iterable[str], update_code: bool) -> Submission:
    submission = following_submission(run)
    stored, given = run.job(), run.job(overrides)
    has_checkpoint = (run.checkpoints / "latest").exists()
    check_resumable(stored, given, has_checkpoint)
    job, notices = place(given, Machine.here(given), local=False)
    splits = ("val",) if run.about()["purpose"] == "eval" else ("train", "val")
    # A command's files are in the snapshot, whatever has become of the originals.
    refuse(
        problems_with(job if update_code else job.changed(workdir=str(Code.of(run).start)), splits, not has_checkpoint)
    )
    fetch_before_queueing(job)
    submission.claim(Owner.process(os.getpid()))
    before = run.job_file.read_bytes()
    try:
        if update_code:
            notices += take_snapshot(job, run)
        run.store_job(job, defaults=update_code)
        _start(job, submission, notices)
    except RequestError as error:
        files.replace_file(run.job_file, before)
        submission.record("ended", state="failed", reason=str(error))
        raise
    return submission


def submit_successor(current: Submission, bad_node: str, why: str) -> bool:
    """From a supervisor: go on as a new job that avoids a node, since a running job's exclusions cannot be changed.

    Returns False, having done nothing, if the job would not fit the cluster without that node.
    """
    run, submission = current.run, current.next()
    stored = run.job()
    excluded = ",".join(filter(None, [stored.slurm.options.get("exclude"), bad_node]))
    # What this job waited for is over.
    options = {
        name: value for name, value in stored.slurm.options.items() if name not in ("dependency", "begin", "hold")
    }
    job = stored.changed(slurm={"options": options | {"exclude": excluded}})
    planned = plan(job, submission, Code.of(run), sys.executable, os.environ["PATH"])
    if not scheduler.would_accept(_executor(job).render(planned), hidden_from_sbatch(os.environ, planned.options)):
        return False
    submission.claim(current.owner())
    run.store_job(job)
    try:
        _start(job, submission, [f"Going on in a new job, which excludes {bad_node}: {why}."], successor=True)
    except RequestError as error:
        submission.record("ended", state="failed", reason=f"{why}. {error}")
    return True


def _start(job: Job, submission: Submission, notices: list[str], successor: bool = False) -> None:
    planned, executor = (
        plan(job, submission, Code.of(submission.run), sys.executable, os.environ["PATH"]),
        _executor(job),
    )
    submission.script.write_text(executor.render(planned))
    # Before the start: from then on the events are the supervisor's to write.
    submission.record("submitted", executor=job.launch.executor, successor=successor)
    for message in notices:
        submission.record("notice", message=message)
    submission.hand_to(executor.start(planned, submission))


def dry_run(job: Job, machine: Machine, run_dir: Path | None) -> str:
    """The script that would be submitted, and the commands that its supervisor would run."""
    run = place_for(job, run_dir)
    code = Code.planned(job, run)
    on_slurm = job.launch.executor == "slurm"
    allocation = Allocation.requested(job) if on_slurm else Allocation.local(machine)
    commands = attempt_commands(job, allocation, Attempt(run, 1), code, 29500, os.environ)
    script = _executor(job).render(plan(job, Submission(run, 1), code, sys.executable, os.environ["PATH"]))
    ranks = "\n\n".join(map(str, commands)).splitlines()
    return "\n".join(
        [script, "# The supervisor picks a free port, then runs:", "#", *(f"# {line}".rstrip() for line in ranks)]
    )
