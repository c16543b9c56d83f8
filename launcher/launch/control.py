"""Looking at a run from outside, waiting for it, and cancelling it."""

import time
from collections.abc import Iterator, Sequence

from launcher.errors import RequestError
from launcher.launch.schedulers import current_owner, scheduler_named
from launcher.runs.directory import RunDirectory, Submission
from launcher.runs.owner import Owner
from launcher.runs.state import ACTIVE, SchedulerState, Status, is_settled, last_state_event, status_of


def scheduler_states(owners: Sequence[Owner]) -> list[SchedulerState]:
    """Return the state of each owner. A process that this host can see is looked at; each scheduler is asked once."""
    groups: dict[str, list[Owner]] = {}
    for owner in owners:
        groups.setdefault(owner.scheduler_name if owner.is_alive() is None else "local", []).append(owner)
    states: dict[Owner, SchedulerState] = {}
    for name, group in groups.items():
        for owner, state in zip(group, scheduler_named(name).states(group), strict=True):
            # That the user's own allocation ended well says nothing of a run inside it.
            states[owner] = SchedulerState("gone") if state.state == "completed" and not owner.is_batch_job else state
    return [states[owner] for owner in owners]


def statuses(runs: Sequence[RunDirectory]) -> list[Status]:
    submissions = [run.last_submission() for run in runs]
    unsettled = [submission for submission in submissions if not is_settled(submission.state_events())]
    states = dict(zip(unsettled, scheduler_states([submission.owner() for submission in unsettled]), strict=True))
    return [status_of(submission, states.get(submission, SchedulerState("unknown"))) for submission in submissions]


def status(run: RunDirectory) -> Status:
    return statuses([run])[0]


def watch(run: RunDirectory) -> Iterator[Status]:
    """The status, again and again, ending with a final one. Slurm is asked less often the longer this takes."""
    began, ask_at, view, seen = time.monotonic(), 0.0, SchedulerState("unknown"), None
    while True:
        submission = run.last_submission()
        owner, now = submission.owner(), time.monotonic()
        seen, earlier = (owner, last_state_event(submission.state_events())), seen
        if now >= ask_at or seen != earlier or owner.job_id is None:
            [view], ask_at = scheduler_states([owner]), now + pause_after(now - began)
        yield (current := status_of(submission, view))
        if current.state not in ACTIVE:
            return
        time.sleep(min(2, 0.1 + (now - began) / 300))


def pause_after(seconds: float) -> float:
    """Between two questions to Slurm, after waiting for so long."""
    return min(60, 1 + seconds / 10)


def following_submission(run: RunDirectory) -> Submission:
    """The next submission of a run that nobody else is running."""
    last = run.last_submission()
    owner, me = last.owner(), current_owner()
    requeued = me.job_id is not None and owner.job_id == me.job_id and me.restarts > owner.restarts
    if not requeued and (current := status(run)).state in ACTIVE:
        raise RequestError(f"{run.path} is still {current.state}. Wait for it, or `launcher cancel` it first.")
    return last.next()


def cancel(run: RunDirectory) -> Status:
    """Let the ranks save and stop, and wait until they have. A run that has ended is left as it is."""
    if (current := status(run)).state not in ACTIVE:
        return current
    submission = run.last_submission()
    submission.cancel_file.touch()
    owner = submission.owner()
    if owner.waits_for:  # that process has others to start, and passes over a run with a cancel file
        submission.record("ended", state="cancelled", reason="it never started")
        return status(run)
    if current.state == "pending" and owner.job_id:  # the user's own sbatch script, too, once it is requeued
        owner = Owner(owner.job_id, scheduler=owner.scheduler)
    # The supervisor also looks for the cancel file, but NFS can hide that for a minute.
    scheduler = scheduler_named(owner.scheduler_name if owner.is_batch_job else "local")
    if current.state == "running" and last_state_event(submission.events()).get("event") == "attempt_started":
        scheduler.signal_supervisor(owner)
    elif error := scheduler.cancel([owner]):
        raise RequestError(f"{scheduler.title} job {owner.job_id} could not be cancelled: {error}")
    deadline = time.monotonic() + run.job().launch.stop_timeout + 30
    for current in watch(run):  # noqa: B007
        if time.monotonic() > deadline:
            break
    if owner.is_batch_job:
        scheduler.cancel([owner])
    elif current.state in ACTIVE:
        # Its host is out of sight and does not answer. If it is alive, the cancel file will still stop it.
        submission.record("ended", state="cancelled", reason=f"its process on {owner.host} did not answer")
    return status(run)
