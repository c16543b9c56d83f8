"""Reading the status of a run from any process, waiting for the run, and cancelling it."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

from launcher.errors import DamagedError, RequestError, SchedulerUnavailableError
from launcher.launch.owner_states import scheduler_states
from launcher.launch.schedulers import current_owner, scheduler_named
from launcher.runs.directory import RunDirectory, Submission
from launcher.runs.records import noting_damage
from launcher.runs.state import (
    ACTIVE_STATES,
    SchedulerState,
    Status,
    is_settled,
    last_state_event,
    scheduler_state_of,
    status_of,
)
from launcher.spec.options.placement import Launch


def statuses(runs: Sequence[RunDirectory], left_out: list[DamagedError] | None = None) -> list[Status]:
    """Return the status of each run. Schedulers are asked only about runs whose events leave their state open.

    A damaged run raises DamagedError. With `left_out`, that error is added to the list, and the run gets no status.
    """
    settled_events, unsettled, found = {}, {}, []
    for run in runs:
        with noting_damage(left_out):
            events = (submission := run.last_submission()).state_events()
            if not is_settled(events):
                unsettled[submission], events = submission.owner(), []
            settled_events[submission] = events[-1:]
    states = scheduler_states(unsettled)
    for submission, events in settled_events.items():
        with noting_damage(left_out):
            found.append(status_of(submission, states.get(submission, SchedulerState("unknown")), events))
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
        if now >= next_query or seen != last_seen or owner.scheduler_name == "local":
            settled = is_settled([seen[1]] if seen[1] else [])  # Asking a silent scheduler would only delay the end.
            scheduler_state = scheduler_state if settled else scheduler_states({submission: owner})[submission]
            next_query, last_seen = now + query_interval(now - began), seen
        yield (current := status_of(submission, scheduler_state))
        if current.state not in ACTIVE_STATES:
            return
        time.sleep(min(2, 0.1 + (now - began) / 300))


def query_interval(seconds_waited: float) -> float:
    """Return the seconds to leave between two queries to the scheduler, which grow from 1 to 60 during a wait."""
    return min(60, 1 + seconds_waited / 10)


def next_submission(run: RunDirectory, current: Status | None = None) -> Submission:
    """Return the run's next submission, not yet claimed. Raise RequestError if another job or process has the run.

    `current` is the run's status, if the caller has just read it.
    """
    last = run.last_submission()
    owner, caller = last.owner(), current_owner()
    # After a requeue the run looks active, but only because its job is the caller's own.
    requeued = caller.job_id is not None and owner.job_id == caller.job_id and caller.restarts > owner.restarts
    if current and (owner.job_id != current.job_id or owner.is_alive()):
        current = None  # Another process has submitted the run since.
    if not requeued and (current := current or status(run)).state in ACTIVE_STATES:
        if scheduler_state_of(current).scheduler_is_down:
            raise RequestError(f"{run.path} may still be {current.state}. {current.reason}. Try again later.")
        raise RequestError(f"{run.path} is still {current.state}. Wait for it, or `launcher cancel` it first.")
    return last.next()


def cancel(run: RunDirectory) -> Status:
    """Tell the ranks to save and stop, wait for them, and return the status. A run that has ended is left alone."""
    if (current := status(run)).state not in ACTIVE_STATES:
        return current
    submission = run.last_submission()
    submission.cancel_file.touch()  # The supervisor looks for this file too, but NFS can hide it for a minute.
    if submission.owner().waits_for:  # The owner submits or queues other runs too, so it is not signalled.
        submission.record("ended", state="cancelled", reason="it never started")
        return status(run)
    options = Launch()
    with suppress(DamagedError):  # A run must be cancellable even if its job.yaml is damaged.
        options = run.job().launch
    deadline, has_sent_request = time.monotonic() + options.stop_timeout + 30, False
    for current in watch(run):
        if time.monotonic() > deadline or current.state not in ACTIVE_STATES:
            break
        if not has_sent_request and not scheduler_state_of(current).scheduler_is_down:
            with suppress(SchedulerUnavailableError):
                _tell_to_end(submission, current)
                has_sent_request = True
    owner = submission.owner()
    if current.state in ACTIVE_STATES and not has_sent_request:
        raise RequestError(f"{current.reason}. The run is marked as cancelled: if it starts, it ends at once.")
    if owner.is_batch_job:
        with suppress(SchedulerUnavailableError):  # The supervisor has ended, so the job ends by itself.
            scheduler_named(owner.scheduler_name).cancel([owner])
        ending = time.monotonic() + 30
        return next(last for last in watch(run) if last.state not in ACTIVE_STATES or time.monotonic() > ending)
    if current.state in ACTIVE_STATES:
        # The owner is on another host and has not reacted. If the owner is alive, the cancel file will still stop it.
        submission.record("ended", state="cancelled", reason=f"its process on {owner.host} did not answer")
    return status(run)


def _tell_to_end(submission: Submission, current: Status) -> None:
    """Signal the supervisor if the ranks are running, so that they can save. Otherwise end the job or process."""
    owner = submission.owner()
    # A queued job is cancelled as a whole, even if it is the user's own batch script that has been requeued.
    is_whole_job = owner.is_batch_job or (current.state == "pending" and owner.job_id)
    scheduler = scheduler_named(owner.scheduler_name if is_whole_job else "local")
    if current.state == "running" and last_state_event(submission.state_events()).get("event") == "attempt_started":
        scheduler.signal_supervisor(owner)
    elif error := scheduler.cancel([owner]):
        raise RequestError(f"{scheduler.title} job {owner.job_id} could not be cancelled: {error}")
