"""A run's attempts, and what their GPU-hours went to."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise

from launcher.runs import files
from launcher.runs.directory import Attempt, RunDirectory

# The trainer's own names for the uses of its time, and the ledger's.
NAMES = {
    "compute": "training",
    "communication": "communication",
    "validation": "validation",
    "data": "data",
    "checkpoint": "checkpoints",
    "startup": "start-up",
}
REPEATED, OTHER, UNDIVIDED = "repeated", "other", "your program"
REPORTED_USES = (*NAMES.values(), REPEATED, OTHER, UNDIVIDED)


@dataclass
class AttemptUsage:
    """One attempt."""

    number: int
    queued: float | None  # since when it had waited
    began: float
    ended: float
    ranks: int
    gpus: int
    hosts: list[str]
    image: str | None
    progress: files.Record
    cause: str | None = None
    evidence: str = ""
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))


def attempt_usages(run: RunDirectory, active_at: float | None = None) -> list[AttemptUsage]:
    """`active_at`: the time now, if the last attempt is still running."""
    usages: list[AttemptUsage] = []
    queued = None
    for event in files.read_records(run.events):
        kind, then = event["event"], event["time"]
        if kind == "attempt_started":
            progress = files.read_record((attempt := Attempt(run, event["attempt"])).progress_file)
            # If nobody saw it end, its last sign of life is all that there is.
            alive = max([then, *(f.stat().st_mtime for f in [attempt.log(0)] if f.exists())])
            hosts, image = event.get("hosts", [event["host"]]), event.get("image")
            facts = (event["ranks"], event.get("gpus", 0), hosts, image, progress)
            usages.append(AttemptUsage(attempt.number, queued, then, progress.get("time") or alive, *facts))
        elif kind == "training" and usages:
            usages[-1].progress.setdefault("first_step", event["step"])
            usages[-1].gpus = usages[-1].gpus or usages[-1].ranks * (event["device"] == "cuda")
        elif kind == "attempt_ended" and usages:
            usages[-1].ended = then
        elif kind == "diagnosis" and usages:
            usages[-1].cause, usages[-1].evidence = event["cause"], event["evidence"]
        elif kind == "ended" and usages and usages[-1].cause is None and queued is None:
            usages[-1].cause, usages[-1].ended = event["state"], then
        if kind in ("submitted", "attempt_started") or event.get("by_slurm"):
            queued = None if kind == "attempt_started" else then
    if active_at and usages and usages[-1].cause is None:
        usages[-1].cause, usages[-1].ended = "running", active_at
    is_trainer = any("first_step" in usage.progress for usage in usages)
    for usage in usages:
        usage.seconds.update(
            {NAMES[use]: spent for use, spent in usage.progress.get("seconds", {}).items() if use in NAMES}
        )
        rest = max(0, usage.ended - usage.began - sum(usage.seconds.values()))
        usage.seconds[UNDIVIDED if not is_trainer else OTHER if usage.seconds else NAMES["startup"]] += rest
    for usage, following in pairwise(usage for usage in usages if "first_step" in usage.progress):
        _set_aside_repeated(usage, following.progress["first_step"])
    return usages


def _set_aside_repeated(usage: AttemptUsage, kept_until: int) -> None:
    first, last = usage.progress["first_step"], usage.progress.get("step", 0)
    if last > first:
        lost = min(1, max(0, last - kept_until) / (last - first))
        for use in ("training", "communication", "data"):
            usage.seconds[REPEATED] += usage.seconds[use] * lost
            usage.seconds[use] *= 1 - lost


def hours_by_use(usages: list[AttemptUsage]) -> tuple[str, dict[str, float]]:
    """The unit, and the hours. A run without GPUs is counted by its ranks."""
    on_gpus = any(usage.gpus for usage in usages)
    hours = {
        use: sum(s.seconds[use] * (s.gpus if on_gpus else s.ranks) for s in usages) / 3600 for use in REPORTED_USES
    }
    return "GPU-hours" if on_gpus else "rank-hours", {use: spent for use, spent in hours.items() if spent}


TIMED_USES = ("compute", "data", "communication", "checkpoint", "validation", "startup")


def seconds_of(run: RunDirectory) -> dict[str, float]:
    """Over all attempts. Empty for a command, and before the first step."""
    total = Counter[str]()
    for number in range(run.last_attempt().number):
        total.update(files.read_record(Attempt(run, number + 1).progress_file).get("seconds", {}))
    return dict(total)


def shares(seconds: Mapping[str, float]) -> str:
    total = sum(seconds.values()) or 1
    return "Time: " + ", ".join(f"{seconds.get(use, 0) / total:.0%} {use}" for use in TIMED_USES) + "."
