"""Submitting, retrying and cancelling the runs of a sweep together."""

import shutil
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from launcher.errors import RequestError
from launcher.launch import control
from launcher.launch.allocation import Machine
from launcher.launch.checks.preflight import check_run_directory
from launcher.launch.dependencies import NO_DEPENDENCIES, Dependencies
from launcher.launch.plan import make_plan
from launcher.launch.schedulers import scheduler_for, scheduler_named
from launcher.launch.submit import check_before_submit, plan_new_run, plan_resumption, render_dry_run
from launcher.runs.creation import create_run, create_sweep, planned_directory
from launcher.runs.directory import RunDirectory, Submission
from launcher.runs.snapshot import Snapshot
from launcher.runs.state import ACTIVE_STATES
from launcher.runs.sweep import Sweep
from launcher.spec.job import Job


@dataclass(frozen=True)
class SweepMember:
    """One run of a sweep that has not been submitted yet."""

    settings: dict[str, str]  # this run's value of each swept key, as the user typed it
    job: Job  # as `place_job` returned it
    notices: list[str]  # what `place_job` changed


def submit_sweep(
    members: Sequence[SweepMember], folder: Path | None, dependencies: Dependencies, at_once: int | None
) -> Sweep:
    """Check all members, create the sweep's directory and queue its runs. If one run is refused, nothing is kept."""
    jobs = [member.job for member in members]
    _require_one_scheduler(jobs)
    warnings = check_before_submit(jobs, dependencies, [check_run_directory(jobs[0], folder)])
    sweep = create_sweep(jobs[0], folder, [member.settings for member in members], at_once)
    try:
        with ExitStack() as stack:
            plans = []
            for member, (job, planned) in zip(members, _numbered_runs(members, sweep.path), strict=True):
                run, snapshot_notices = create_run(job, planned.path)
                notices = member.notices + warnings + snapshot_notices
                plans.append(stack.enter_context(plan_new_run(job, run, notices, dependencies)))
            scheduler_for(jobs[0]).submit_sweep(plans, at_once)
    except RequestError:
        shutil.rmtree(sweep.path)
        raise
    return sweep


def _numbered_runs(members: Sequence[SweepMember], folder: Path) -> list[tuple[Job, RunDirectory]]:
    """Return each member's job, with its number added to its name, and its run directory in the sweep's `folder`."""
    runs = []
    for number, job in enumerate(member.job for member in members):
        copy_to = job.copy_to and str(Path(job.copy_to, folder.name))
        runs.append((job.changed(name=f"{job.name}-{number}", copy_to=copy_to), RunDirectory(folder / str(number))))
    return runs


def _require_one_scheduler(jobs: Iterable[Job]) -> None:
    if len({job.launch.executor for job in jobs}) > 1:
        raise RequestError("These runs would go to different schedulers. Give them all the same launch.executor.")


def retry_sweep(
    sweep: Sweep, overrides: list[str], update_code: bool, dependencies: Dependencies, at_once: int | None
) -> int:
    """Resume the sweep's runs that failed or were cancelled, and return how many there were."""
    runs = sweep.runs()
    states = [status.state for status in control.statuses(runs)]
    stopped = [run for run, state in zip(runs, states, strict=True) if state not in (*ACTIVE_STATES, "completed")]
    with ExitStack() as stack:
        plans = [stack.enter_context(plan_resumption(run, overrides, update_code, dependencies)) for run in stopped]
        _require_one_scheduler(plan.job for plan in plans)
        if plans:
            scheduler_for(plans[0].job).submit_sweep(plans, at_once or sweep.metadata()["at_once"])
    return len(stopped)


def cancel_sweep(sweep: Sweep) -> None:
    """Cancel the sweep's active runs. Pending runs go first, or each would start when the run before it ends."""
    statuses = control.statuses(sweep.runs(), left_out=[])  # A damaged run must not keep the others running.
    active = {RunDirectory(Path(status.path)): status for status in statuses if status.state in ACTIVE_STATES}
    for run in active:
        run.last_submission().cancel_file.touch()
    pending = [run for run, status in active.items() if status.state == "pending"]
    queued = {run: run.last_submission().owner() for run in pending if active[run].job_id}
    for name in {owner.scheduler_name for owner in queued.values()}:
        scheduler_named(name).cancel([owner for owner in queued.values() if owner.scheduler_name == name])
    for run in sorted(active, key=lambda run: active[run].state == "running"):
        if run not in queued:
            control.cancel(run)


def render_sweep_dry_run(
    members: Sequence[SweepMember],
    machine: Machine,
    folder: Path | None,
    dependencies: Dependencies,
    at_once: int | None,
) -> str:
    """Return the scripts that would queue the sweep, the settings of every run, and the dry run of the first run."""
    runs = _numbered_runs(members, planned_directory(members[0].job, folder).path)
    first_job, first_run = runs[0]
    snapshot = Snapshot.planned(first_job, first_run)  # an array's script does not depend on the snapshot
    plans = [make_plan(job, Submission(run, 1), snapshot, dependencies) for job, run in runs]
    scripts = scheduler_for(first_job).render_sweep(plans, at_once)
    listing = [f"# Run {number}: {member.settings}" for number, member in enumerate(members)]
    first_script = render_dry_run(first_job, machine, first_run.path, NO_DEPENDENCIES)
    return "\n".join([*scripts, *listing, "", "# The script of run 0:", first_script])
