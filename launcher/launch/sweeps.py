"""Submitting the runs of a sweep together, and retrying those that did not complete."""

import shutil
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from launcher.errors import RequestError
from launcher.launch import control
from launcher.launch.allocation import Machine
from launcher.launch.checks.all_checks import of_room
from launcher.launch.dependencies import Dependencies
from launcher.launch.plan import make_plan
from launcher.launch.schedulers import scheduler_named
from launcher.launch.submit import check_before_submit, dry_run, new_run, resumed_run
from launcher.runs.creation import create_sweep, place_for
from launcher.runs.directory import RunDirectory, Submission
from launcher.runs.snapshot import Snapshot
from launcher.runs.state import ACTIVE
from launcher.runs.sweep import Sweep
from launcher.spec.job import Job


@dataclass(frozen=True)
class SweepMember:
    settings: dict[str, str]
    job: Job  # placed
    notices: list[str]


def submit_sweep(
    members: Sequence[SweepMember], folder: Path | None, after: Dependencies, at_once: int | None
) -> Sweep:
    first = members[0].job
    _require_one_executor(member.job for member in members)
    warnings = check_before_submit([member.job for member in members], after, of_room(first, folder))
    sweep = create_sweep(first, folder, [member.settings for member in members], at_once)
    try:
        with ExitStack() as stack:
            plans = [
                stack.enter_context(new_run(job, member.notices + warnings, run.path, after))
                for member, (job, run) in zip(members, _runs(members, sweep.path), strict=True)
            ]
            scheduler_named(first.launch.executor).submit_sweep(plans, at_once)
    except RequestError:
        shutil.rmtree(sweep.path)
        raise
    return sweep


def _runs(members: Sequence[SweepMember], folder: Path) -> list[tuple[Job, RunDirectory]]:
    runs = []
    for number, job in enumerate(member.job for member in members):
        copy_to = job.copy_to and str(Path(job.copy_to, folder.name))
        runs.append((job.changed(name=f"{job.name}-{number}", copy_to=copy_to), RunDirectory(folder / str(number))))
    return runs


def _require_one_executor(jobs: Iterable[Job]) -> None:
    if len({job.launch.executor for job in jobs}) > 1:
        raise RequestError("Some of these runs are for Slurm, and some are local. Give all one launch.executor.")


def retry_sweep(sweep: Sweep, overrides: list[str], update_code: bool, after: Dependencies, at_once: int | None) -> int:
    """Resumes the runs that failed or were cancelled, and returns their number."""
    runs = sweep.runs()
    states = [status.state for status in control.statuses(runs)]
    stopped = [run for run, state in zip(runs, states, strict=True) if state not in (*ACTIVE, "completed")]
    with ExitStack() as stack:
        plans = [stack.enter_context(resumed_run(run, overrides, update_code, after)) for run in stopped]
        _require_one_executor(plan.job for plan in plans)
        if plans:
            scheduler_named(plans[0].job.launch.executor).submit_sweep(plans, at_once or sweep.about()["at_once"])
    return len(stopped)


def cancel_sweep(sweep: Sweep) -> None:
    """Those that wait go first, or each would start as the one before it ends."""
    runs = sweep.runs()
    active = [pair for pair in zip(runs, control.statuses(runs), strict=True) if pair[1].state in ACTIVE]
    for run, _ in active:
        run.last_submission().cancel_file.touch()
    queued = {
        run: run.last_submission().owner() for run, status in active if status.state == "pending" and status.job_id
    }
    for name in {owner.scheduler_name for owner in queued.values()}:
        scheduler_named(name).cancel([owner for owner in queued.values() if owner.scheduler_name == name])
    for run, _ in sorted(active, key=lambda pair: pair[1].state == "running"):
        if run not in queued:
            control.cancel(run)


def dry_run_of_sweep(
    members: Sequence[SweepMember], machine: Machine, folder: Path | None, after: Dependencies, at_once: int | None
) -> str:
    """Each array's script, the settings of every run, and the first in full."""
    runs = _runs(members, place_for(members[0].job, folder).path)
    first, place = runs[0]
    snapshot = Snapshot.planned(first, place)  # an array's script does not depend on the snapshot
    plans = [make_plan(job, Submission(run, 1), snapshot, after) for job, run in runs]
    scripts = scheduler_named(first.launch.executor).render_sweep(plans, at_once)
    listed = [f"# Run {number}: {member.settings}" for number, member in enumerate(members)]
    return "\n".join([*scripts, *listed, "", "# The script of run 0:", dry_run(first, machine, place.path)])
