"""What `why` says: the supervisor's own diagnosis, or where it left none, what the logs and Slurm still show."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from launcher.errors import RequestError
from launcher.runs import files
from launcher.runs.directory import Attempt, RunDirectory, Submission
from launcher.runs.failures import old_releases
from launcher.runs.failures.advice import advice_for
from launcher.runs.failures.failure_finder import FailureFinder
from launcher.runs.failures.log_patterns import SHOWN, without_noise
from launcher.runs.files import Record
from launcher.runs.state import ACTIVE, Status, last_state_event, scheduler_state_of

# What Slurm writes to the submission's log when it ends a job, by cause.
SLURM_MESSAGES = {
    "time_limit": r"DUE TO TIME LIMIT",
    "lost_node": r"DUE TO NODE FAILURE",
    "preempted": r"DUE TO PREEMPTION",
    "host_out_of_memory": r"Detected \d+ oom.kill",
}
EARLIER = 3


@dataclass(frozen=True)
class Explanation:
    cause: str
    summary: str
    advice: str = ""
    rank: int | None = None
    node: str | None = None
    lines: Sequence[str] = ()
    attempt: int | None = None
    log: str | None = None  # where the lines are from
    earlier: Sequence[str] = ()  # the last few attempts before it that ended badly


def explain(run: RunDirectory, status: Status) -> Explanation:
    submission = run.last_submission()
    if status.state == "failed":
        found = _of_a_failure(submission, status)
    else:
        summary = status.reason or f"it {'is' if status.state in ACTIVE else 'was'} {status.state}"
        summary = "it completed" if status.state == "completed" else summary
        found = Explanation(status.state, summary, advice_for(status.state, False))
        if (
            status.state == "cancelled"
            and (dependencies := submission.dependencies())
            and not submission.cancel_file.exists()
        ):
            summary = status.reason or f"it was cancelled while it waited for {dependencies[0]}"
            found = Explanation("cancelled", summary, "See `why` of that run. Resume that first, and then this one.")
    earlier = [
        f"attempt {event['attempt']}: {event['cause']}: {event['evidence']}"
        for event in _diagnoses(submission.events_with_predecessors())
        if event["attempt"] != found.attempt and event["cause"] not in ("completed", "cancelled")
    ]
    return replace(found, earlier=earlier[-EARLIER:])


def explain_attempt(run: RunDirectory, number: int) -> Explanation:
    for event in _diagnoses(files.read_records(run.events)):
        if event["attempt"] == number:
            return _of_a_diagnosis(run, event)
    raise RequestError(f"{run.path} has no diagnosis of attempt {number}. Leave out --attempt.")


def _diagnoses(events: list[Record]) -> list[Record]:
    found, attempt = [], None
    for event in events:
        attempt = event["attempt"] if event["event"] == "attempt_ended" else attempt
        found += [event | {"attempt": attempt}] * (event["event"] == "diagnosis")
    return found


def _of_a_diagnosis(run: RunDirectory, event: Record) -> Explanation:
    attempt, rank, lines = Attempt(run, event["attempt"]), event["rank"], event.get("lines", ())
    log = attempt.starter_log if rank is None and event["cause"] != "hang" else attempt.log(rank or 0)
    summary = ". ".join(filter(None, [event["evidence"], event.get("verdict")]))
    where = str(log) if lines else None
    return Explanation(event["cause"], summary, event["advice"], rank, event["node"], lines, attempt.number, where)


def _of_a_failure(submission: Submission, status: Status) -> Explanation:
    run, events = submission.run, submission.events()
    log = without_noise(files.last_lines(submission.log))[-SHOWN:]
    of_the_log = Explanation("unknown", status.reason or "it failed", lines=log, log=str(submission.log))
    # After a requeue, too, when the events still end with the attempt before.
    if failed := " ".join(files.last_lines(submission.setup_failure_file)) or old_releases.setup_failure_in(log):
        return replace(of_the_log, cause="setup", summary=failed, advice=advice_for("setup", False))
    started = next((event for event in reversed(events) if event["event"] == "attempt_started"), {})
    for event in _diagnoses(events)[-1:]:
        if event["attempt"] == started["attempt"] and event["action"] not in ("restart", "cancel"):
            return _of_a_diagnosis(run, event)
    is_trainer = any(event["event"] == "training" for event in events)
    for cause, pattern in SLURM_MESSAGES.items():
        if cause == scheduler_state_of(status).cause or re.search(pattern, "\n".join(log[-3:])):
            return replace(of_the_log, cause=cause, advice=advice_for(cause, is_trainer))
    if started:
        attempt, hosts = Attempt(run, started["attempt"]), started.get("hosts", [])
        node = hosts[0] if len(hosts) == 1 else None
        if first := FailureFinder(attempt, [node] * started["ranks"]).first_to_fail():
            rank, sign, cause = *first, str(first[1].cause)
            summary, advice = f"rank {rank} said: {sign.line}", advice_for(cause, is_trainer, node)
            return Explanation(cause, summary, advice, rank, node, sign.lines, attempt.number, str(attempt.log(rank)))
    if files.is_full(run.path):
        return Explanation(
            "full_disk", "the run directory's disk or quota is full", advice_for("full_disk", is_trainer)
        )
    cause = "refused" if last_state_event(events).get("state") == "failed" else "unknown"
    return replace(of_the_log, cause=cause, advice=advice_for(cause, is_trainer))
