"""Reading the status of a run from any process, waiting for the run, and cancelling it."""

import time
from collections.abc import Iterator, Sequence

from launcher.errors import DamagedError, RequestError
from launcher.launch.schedulers import current_owner, scheduler_named
from launcher.runs.directory import RunDirectory, Submission
from launcher.runs.owner import Owner
from launcher.runs.records import noting_damage
from launcher.runs.state import ACTIVE_STATES, SchedulerState, Status, is_settled, last_state_event, status_of


def scheduler_states(owners: Sequence[Owner]) -> list[SchedulerState]:
    """Return the state of each owner. Each scheduler is asked once, and not about processes that this host sees."""
    groups: dict[str, list[Owner]] = {}
    for owner in owners:
        groups.setdefault(owner.scheduler_name if owner.is_alive() is None else "local", []).append(owner)
    states: dict[Owner, SchedulerState] = {}
    for name, group in groups.items():
        for owner, state in zip(group, scheduler_named(name).states(group), strict=True):
            # An allocation that the user held can end as `completed` whatever became of the run inside it.
            states[owner] = SchedulerState("gone") if state.state == "completed" and not owner.is_batch_job else state
    return [states[owner] for owner in owners]


def statuses(runs: Sequence[RunDirectory], left_out: list[DamagedError] | None = None) -> list[Status]:
    """Return the status of each run. Schedulers are asked only about runs whose events leave their state open.

    A damaged run raises DamagedError. With `left_out`, that error is added to the list, and the run gets no status.
    """
    submissions, unsettled, found = [], {}, []
    for run in runs:
        with noting_damage(left_out):
            if not is_settled((submission := run.last_submission()).state_events()):
                unsettled[submission] = submission.owner()
            submissions.append(submission)
    states = dict(zip(unsettled, scheduler_states(list(unsettled.values())), strict=True))
    for submission in submissions:
        with noting_damage(left_out):
            found.append(status_of(submission, states.get(submission, SchedulerState("unknown"))))
    return found


def status(run: RunDirectory) -> Status:
    return statuses([run])[0]


def watch(run: RunDirectory) -> Iterator[Status]:
    """Yield the run's status repeatedly, until and including its final status.

    The run's files are read every time. The scheduler is asked when the files show a change, and otherwise less and
    less often.
    """
    began, next_query = time.monotonic(), 0.0
    scheduler_state, last_seen = SchedulerState("unknown"), None
    while True:
        submission = run.last_submission()
        owner, now = submission.owner(), time.monotonic()
        seen = (owner, last_state_event(submission.state_events()))
        if now >= next_query or seen != last_seen or owner.job_id is None:
            [scheduler_state] = scheduler_states([owner])
            next_query, last_seen = now + query_interval(now - began), seen
        yield (current := status_of(submission, scheduler_state))
        if current.state not in ACTIVE_STATES:
            return
        time.sleep(min(2, 0.1 + (now - began) / 300))


def query_interval(seconds_waited: float) -> float:
    """Return the seconds to leave between two queries to the scheduler, which grow from 1 to 60 during a wait."""
    return min(60, 1 + seconds_waited / 10)


def next_submission(run: RunDirectory) -> Submission:
    """Return the run's next submission, not yet claimed. Raise RequestError if another job or process has the run."""
    last = run.last_submission()
    owner, caller = last.owner(), current_owner()
    # After a requeue the run looks active, but only because its job is the caller's own.
    requeued = caller.job_id is not None and owner.job_id == caller.job_id and caller.restarts > owner.restarts
    if not requeued and (current := status(run)).state in ACTIVE_STATES:
        raise RequestError(f"{run.path} is still {current.state}. Wait for it, or `launcher cancel` it first.")
    return last.next()


def cancel(run: RunDirectory) -> Status:
    """Tell the ranks to save and stop, wait for them, and return the status. A run that has ended is left alone."""
    if (current := status(run)).state not in ACTIVE_STATES:
        return current
    submission = run.last_submission()
    submission.cancel_file.touch()
    owner = submission.owner()
    if owner.waits_for:  # the local queue has other runs to start, and skips a run that has a cancel file
        submission.record("ended", state="cancelled", reason="it never started")
        return status(run)
    if current.state == "pending" and owner.job_id:
        # A queued job is cancelled as a whole, even if it is the user's own batch script that has been requeued.
        owner = Owner(owner.job_id, scheduler=owner.scheduler)
    # The supervisor also looks for the cancel file, but NFS can hide a new file for a minute.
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
    elif current.state in ACTIVE_STATES:
        # The owner is on another host and has not reacted. If the owner is alive, the cancel file will still stop it.
        submission.record("ended", state="cancelled", reason=f"its process on {owner.host} did not answer")
    return status(run)
