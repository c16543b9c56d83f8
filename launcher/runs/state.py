"""A run's state, derived from its events and from what can be seen of its owner."""

from dataclasses import InitVar, dataclass
from typing import Literal

from launcher.errors import Cause
from launcher.runs import files
from launcher.runs.directory import Attempt, Submission
from launcher.runs.files import Record

State = Literal["pending", "running", "completed", "failed", "cancelled"]
ACTIVE = ("pending", "running")


@dataclass(frozen=True)
class SchedulerState:
    """The owner, as the scheduler or the process table shows it.

    `gone` has ended in a way that nobody remembers. `unknown` could not be asked.
    """

    state: State | Literal["gone", "unknown"]
    reason: str | None = None
    cause: Cause | None = None  # why the job failed, if the scheduler knows
    scheduler_is_down: bool = False


@dataclass(frozen=True)
class Status:
    """What `launcher status --json` prints."""

    state: State
    step: int
    attempts: int
    job_id: str | None
    reason: str | None
    total_steps: int | None
    name: str
    path: str
    samples_per_second: float | None = None
    seconds_left: float | None = None
    score: str | None = None  # its name, such as top1
    best_score: float | None = None
    # An InitVar is left out of `asdict`, so this is for the launcher's own use and is not part of the JSON.
    _scheduler: InitVar[SchedulerState] = SchedulerState("unknown")

    def __post_init__(self, scheduler: SchedulerState) -> None:
        object.__setattr__(self, "_scheduler", scheduler)


def scheduler_state_of(status: Status) -> SchedulerState:
    """Return the scheduler's answer that `status` was derived from."""
    return vars(status)["_scheduler"]


def last_state_event(events: list[Record]) -> Record:
    return next((event for event in reversed(events) if event["event"] in ("attempt_started", "ended")), {})


def is_settled(events: list[Record]) -> bool:
    """The events alone give the state. After Slurm's TERM they do not: it also comes before a requeue."""
    word = last_state_event(events)
    return word.get("event") == "ended" and not word.get("by_slurm")


def derive(events: list[Record], view: SchedulerState, cancel_asked: bool, has_log: bool) -> tuple[State, str | None]:
    word = last_state_event(events)
    ended = word.get("event") == "ended"
    if is_settled(events) or (ended and view.state in ("gone", "unknown")):
        return word["state"], word.get("reason")
    if cancel_asked and view.state not in ACTIVE and not (word and view.state == "unknown"):
        return "cancelled", None
    if view.state == "unknown":
        return "running" if word else "pending", view.reason
    if view.state != "gone":
        return view.state, view.reason
    if word:
        return "failed", "its process ended without a word: it was killed, or its machine went down"
    return ("failed", "it ended before its ranks were started") if has_log else ("cancelled", "it never started")


def status_of(submission: Submission, view: SchedulerState) -> Status:
    """Take `view` first: an owner that is seen to have gone has by then written all its events."""
    run = submission.run
    state, reason = derive(submission.state_events(), view, submission.cancel_file.exists(), submission.log.exists())
    attempts = run.last_attempt().number
    reports = (files.read_record(Attempt(run, number).progress_file) for number in range(attempts, 0, -1))
    progress = next((report for report in reports if "step" in report), {})
    timed = state in ACTIVE and "seconds_per_step" in progress
    return Status(
        state=state,
        step=progress.get("step", 0),
        attempts=attempts,
        job_id=submission.owner().job_id,
        reason=reason,
        total_steps=progress.get("total_steps"),
        name=run.about()["name"],
        path=str(run.path),
        samples_per_second=progress.get("samples_per_second"),
        seconds_left=round((progress["total_steps"] - progress["step"]) * progress["seconds_per_step"])
        if timed
        else None,
        score=progress.get("score"),
        best_score=progress.get("best_score"),
        _scheduler=view,
    )
