"""Handing a new run, or one that has stopped, to an executor."""

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from launcher.errors import RequestError
from launcher.launch.allocation import Machine
from launcher.launch.checks.all_checks import of_room
from launcher.launch.checks.finding import Finding
from launcher.launch.checks.preflight import problems_with, raise_if_problems
from launcher.launch.containers.image_pull import fetch_before_queueing
from launcher.launch.control import following_submission
from launcher.launch.dependencies import Dependencies
from launcher.launch.placement import place
from launcher.launch.plan import NO_DEPENDENCIES, Plan, make_plan
from launcher.launch.schedulers import scheduler_named
from launcher.launch.supervisor.attempt import attempt_commands
from launcher.runs import files
from launcher.runs.creation import create_run, place_for
from launcher.runs.directory import Attempt, RunDirectory, Submission
from launcher.runs.owner import Owner
from launcher.runs.snapshot import Snapshot, take_snapshot
from launcher.spec.changes import check_resumable
from launcher.spec.job import Job


def check_before_submit(
    jobs: Sequence[Job],
    after: Dependencies,
    more: Iterable[Finding] = (),
    purpose: str = "train",
    fresh: bool = True,
) -> list[str]:
    """The quick checks, with all their problems in one refusal; then the image. Returns warnings."""
    splits = ("val",) if purpose == "eval" else ("train", "val")
    requests = {repr((job.resources, job.slurm, job.launch.executor)): job for job in jobs}
    found = [
        f for job in requests.values() for f in scheduler_named(job.launch.executor).check(job, before_submit=True)
    ]
    found += more
    problems = [problem for job in jobs for problem in problems_with(job, splits, fresh, after.paths)]
    raise_if_problems(
        list(dict.fromkeys(problems + [finding.message for finding in found if finding.level == "error"]))
    )
    for job in {repr(job.container): job for job in jobs}.values():
        fetch_before_queueing(job)
    return [finding.message for finding in found if finding.level == "warning"]


def submit_new(
    job: Job,
    notices: list[str],
    run_dir: Path | None,
    purpose: str = "train",
    code_of: RunDirectory | None = None,
    after: Dependencies = NO_DEPENDENCIES,
) -> Submission:
    """`job` has been placed, and `notices` say what that changed."""
    notices = notices + check_before_submit([job], after, of_room(job, run_dir), purpose)
    with new_run(job, notices, run_dir, after, purpose, code_of) as plan:
        scheduler_named(job.launch.executor).submit(plan)
    return plan.submission


@contextmanager
def new_run(
    job: Job,
    notices: list[str],
    run_dir: Path | None,
    after: Dependencies,
    purpose: str = "train",
    code_of: RunDirectory | None = None,
) -> Iterator[Plan]:
    """Ready to be started, and removed again if that is refused."""
    run, about_code = create_run(job, run_dir, purpose, code_of)
    try:
        submission = Submission(run, 1)
        submission.claim(Owner.process(os.getpid()))
        yield _prepare(job, submission, notices + about_code, after)
    except RequestError:
        shutil.rmtree(run.path)  # it was never queued, and holds nothing of the user's
        raise


def resume(
    run: RunDirectory, overrides: Iterable[str], update_code: bool, after: Dependencies = NO_DEPENDENCIES
) -> Submission:
    with resumed_run(run, overrides, update_code, after) as plan:
        scheduler_named(plan.job.launch.executor).submit(plan)
    return plan.submission


@contextmanager
def resumed_run(run: RunDirectory, overrides: Iterable[str], update_code: bool, after: Dependencies) -> Iterator[Plan]:
    """Ready to be started. If that is refused, the stored job is put back."""
    submission = following_submission(run)
    stored, given = run.job(), run.job(overrides)
    has_checkpoint = (run.checkpoints / "latest").exists()
    check_resumable(stored, given, has_checkpoint)
    job, notices = place(given, Machine.here(given), local=False)
    # A command's files are in the snapshot, whatever has become of the originals.
    as_it_runs = job if update_code else job.changed(workdir=str(Snapshot.of(run).start))
    notices += check_before_submit([as_it_runs], after, purpose=run.about()["purpose"], fresh=not has_checkpoint)
    submission.claim(Owner.process(os.getpid()))
    before = run.job_file.read_bytes()
    try:
        if update_code:
            notices += take_snapshot(job, run)
        run.store_job(job, defaults=update_code)
        yield _prepare(job, submission, notices, after)
    except RequestError as error:
        files.replace_file(run.job_file, before)
        submission.record("ended", state="failed", reason=str(error))
        raise


def submit_successor(current: Submission, bad_node: str, why: str) -> bool:
    """From a supervisor: go on as a new job that avoids a node, since a running job's exclusions cannot be changed.

    Returns False, having done nothing, if the job would not fit the cluster without that node.
    """
    run, submission = current.run, current.next()
    scheduler = scheduler_named(current.owner().scheduler_name)
    if (job := scheduler.excluding_node(run.job(), bad_node)) is None:
        return False
    submission.claim(current.owner())
    run.store_job(job)
    try:
        notice = f"Going on in a new job, which excludes {bad_node}: {why}."
        scheduler.submit(_prepare(job, submission, [notice], NO_DEPENDENCIES, successor=True))
        scheduler.transfer_dependents(str(current.owner().job_id), str(submission.owner().job_id))
    except RequestError as error:
        submission.record("ended", state="failed", reason=f"{why}. {error}")
    return True


def _prepare(
    job: Job, submission: Submission, notices: list[str], after: Dependencies, successor: bool = False
) -> Plan:
    plan = make_plan(job, submission, Snapshot.of(submission.run), after)
    submission.script.write_text(scheduler_named(job.launch.executor).render(plan))
    # Before the start: from then on the events are the supervisor's to write.
    submission.record("submitted", executor=job.launch.executor, successor=successor, after=after.paths)
    for message in notices:
        submission.record("notice", message=message)
    return plan


def dry_run(job: Job, machine: Machine, run_dir: Path | None, after: Dependencies = NO_DEPENDENCIES) -> str:
    """The script that would be submitted, and the commands that its supervisor would run."""
    run = place_for(job, run_dir)
    code = Snapshot.planned(job, run)
    scheduler = scheduler_named(job.launch.executor)
    allocation = scheduler.planned_allocation(job, machine)
    commands = attempt_commands(job, allocation, Attempt(run, 1), code, 29500, os.environ)
    script = scheduler.render(make_plan(job, Submission(run, 1), code, after))
    ranks = [f"# {line}".rstrip() for line in "\n\n".join(map(str, commands)).splitlines()]
    return "\n".join([script, "# The supervisor picks a free port, then runs:", "#", *ranks])
