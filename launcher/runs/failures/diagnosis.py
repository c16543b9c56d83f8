"""Why an attempt ended, and what to do about it. Pure: the supervisor gathers the evidence, and acts."""

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import takewhile
from typing import Literal

from launcher.runs.directory import EXIT_BAD_REQUEST, EXIT_STOPPED, EXIT_UNRECOVERABLE
from launcher.runs.failures.advice import KILLED, advice_for
from launcher.runs.failures.failure import Failure, RankExit
from launcher.runs.failures.log_patterns import match_log
from launcher.runs.files import Record

Action = Literal["complete", "cancel", "fail", "restart", "requeue", "exclude"]
Interruption = Literal["cancelled", "time_limit", "preempted"]

STRIKES = 3  # failures in a row on one node, before it is excluded
FRUITLESS_STOPS = 10
RAISED = ("exception", "missing_module", "gpu_out_of_memory", "host_out_of_memory", "shared_memory")
AGAINST_A_NODE = ("lost_node", "signal", "ecc", "hardware", "container", "unknown")


@dataclass(frozen=True)
class AttemptResult:
    """What is known about the end of one attempt. These are the fields of its `attempt_ended` event."""

    status: int  # of the first rank to fail, else 0; negative for a signal
    rank: int | None = None
    host: str | None = None
    last_line: str = ""  # of that rank's log, or the one that names its error
    step: int | None = None
    seconds: float = 0
    saved: bool = False  # a new checkpoint appeared
    hung: bool = False
    lost: Sequence[str] = ()  # nodes that no longer answer
    interruption: Interruption | None = None
    terminated: bool = False  # the job was sent TERM
    sign: str | None = None  # the cause that the log points to
    lines: Sequence[str] = ()  # the few of it that matter

    @classmethod
    def from_rank_exit(cls, report: RankExit) -> "AttemptResult":
        failure = report.failure or Failure(report.last_line)
        return cls(report.status, report.rank, report.host, report.last_line, failure.step, sign=failure.cause)

    @classmethod
    def from_event(cls, event: Record) -> "AttemptResult":
        return cls(**{field.name: event[field.name] for field in fields(cls) if field.name in event})


@dataclass(frozen=True)
class Evidence:
    results: Sequence[AttemptResult]  # since the user last submitted or resumed; the one to judge is the last
    is_trainer: bool
    resumable: bool
    max_restarts: int
    on_slurm: bool


@dataclass(frozen=True)
class Diagnosis:
    cause: str
    action: Action
    rank: int | None
    node: str | None
    evidence: str
    lines: Sequence[str]
    advice: str  # what the user should change
    verdict: str = ""  # why the run is not simply continued

    def __str__(self) -> str:
        return f"{self.evidence}. {self.verdict}" if self.verdict else self.evidence


def cause_of(result: AttemptResult, is_trainer: bool) -> str:
    # A command that leaves with status 0 when it is told to end has not thereby finished.
    if result.status == 0 and (is_trainer or not (result.terminated or result.interruption == "cancelled")):
        return "completed"
    if result.interruption:
        return result.interruption
    if result.lost or result.hung:
        return "lost_node" if result.lost else "hang"
    if result.status == EXIT_STOPPED:
        return "stopped"
    sign = result.sign or (match_log([result.last_line]).cause if result.status > 0 else None)
    if is_trainer and result.rank is not None and result.status in (EXIT_BAD_REQUEST, EXIT_UNRECOVERABLE):
        return sign if sign in ("full_disk", "non_finite_loss", "missing_module") else "refused"
    return sign or ("signal" if result.status < 0 else "unknown")


def diagnose(evidence: Evidence) -> Diagnosis:
    last = evidence.results[-1]
    cause, node = cause_of(last, evidence.is_trainer), _node_of(last)
    action, verdict = _decide(cause, evidence)
    killed = cause == "signal" and last.status == -signal.SIGKILL
    advice = KILLED if killed else advice_for(cause, evidence.is_trainer, node)
    rank, node = (None, None) if last.interruption else (last.rank, node)  # the first to stop is not to blame
    return Diagnosis(cause, action, rank, node, _describe(cause, last), last.lines, advice, verdict)


def _decide(cause: str, evidence: Evidence) -> tuple[Action, str]:
    if cause in ("completed", "cancelled"):
        return "complete" if cause == "completed" else "cancel", ""
    refused = evidence.is_trainer and evidence.results[-1].status == EXIT_BAD_REQUEST and cause == "missing_module"
    if refused or cause in ("full_disk", "refused", "non_finite_loss"):
        return "fail", ""
    if not evidence.resumable:
        return "fail", "A command is continued only with launch.resumable: true" if cause not in RAISED else ""
    judged = [(cause_of(result, evidence.is_trainer), result) for result in reversed(evidence.results)]
    if cause in ("time_limit", "preempted", "stopped"):
        if len(judged) >= FRUITLESS_STOPS and _are_fruitless(judged[:FRUITLESS_STOPS], evidence.is_trainer):
            return (
                "fail",
                f"That is {FRUITLESS_STOPS} times in a row without getting further. Is resources.time too short?",
            )
        return "requeue" if evidence.on_slurm and cause != "stopped" else "restart", ""

    failures = [(why, result) for why, result in judged if why not in ("time_limit", "preempted", "stopped")]
    if len(judged) > 1 and _same_exception(judged[0], judged[1]):
        return "fail", "The same exception came twice at the same step, so a restart would not help"
    # An attempt that saved and then failed is the first of a new row.
    unsaved = len(list(takewhile(lambda pair: not pair[1].saved, judged)))
    in_a_row = sum(pair in failures for pair in judged[: unsaved + 1])
    if in_a_row > evidence.max_restarts:
        gave_up = f"That is {in_a_row} failures with no new checkpoint; launch.max_restarts is {evidence.max_restarts}"
        return "fail", gave_up if evidence.max_restarts else ""
    # A Python exception or a hang says nothing against the node that it showed on.
    nodes = [_node_of(result) for why, result in judged[:STRIKES] if why in AGAINST_A_NODE]
    if evidence.on_slurm and nodes[:1] != [None] and len(nodes) == STRIKES and len(set(nodes)) == 1:
        return "exclude", f"That is {STRIKES} failures in a row on {nodes[0]}"
    return "requeue" if cause == "lost_node" else "restart", ""


def _are_fruitless(judged: list[tuple[str, AttemptResult]], is_trainer: bool) -> bool:
    """Stops are free, so ones that never get anywhere would go on for ever."""
    steps = {result.step if cause == "time_limit" else None for cause, result in judged}
    if len(steps) == 1 and steps != {None}:  # such as in a validation that outlasts the allocation
        return True
    if is_trainer and all(cause == "time_limit" and e.step is None and not e.saved for cause, e in judged):
        return True  # in a survey of the data
    return all(
        not result.saved
        and ((cause == "time_limit" and result.status != EXIT_STOPPED) or (cause == "stopped" and result.seconds < 5))
        for cause, result in judged
    )


def _same_exception(first: tuple[str, AttemptResult], second: tuple[str, AttemptResult]) -> bool:
    # Addresses and byte counts differ between two tellings of one error.
    marks = {(why, e.step, re.sub(r"0x\w+|[\d.]+", "", e.last_line)) for why, e in (first, second)}
    return len(marks) == 1 and first[0] in RAISED and (first[1].step is not None or first[0] == "missing_module")


def _node_of(result: AttemptResult) -> str | None:
    return result.lost[0] if result.lost else result.host


def _describe(cause: str, result: AttemptResult) -> str:
    if fixed := {
        "completed": "it completed",
        "cancelled": "it was cancelled",
        "time_limit": "it reached its time limit",
        "preempted": "Slurm took its nodes back",
        "stopped": "it saved, and asked to be continued",
        "lost_node": f"{', '.join(result.lost)} stopped answering",
    }.get(cause):
        return fixed
    who = "the starter of the ranks" if result.rank is None else f"rank {result.rank} on {result.host}"
    if cause == "hang":
        what = "it made no progress for launch.hang_timeout" if result.hung else "a collective operation timed out"
        who = f"the ranks on {result.host}" if result.rank is None else who
        return f"{what}, waiting for {who}" if result.host else what
    if cause == "full_disk" and not match_log([result.last_line]).cause:
        return "the ranks failed, and the run directory's disk or quota is full"
    said = f": {result.last_line.rstrip('.')}" if result.last_line and cause not in ("unknown", "signal") else ""
    if result.status < 0:
        return f"{who} was killed by signal {-result.status} ({signal.strsignal(-result.status)}){said}"
    return f"{who} failed{said}" if said else f"{who} exited with status {result.status}"
