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
class Stint:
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


def stints_of(run: RunDirectory, active_at: float | None = None) -> list[Stint]:
    """`active_at`: the time now, if the last attempt is still running."""
    stints: list[Stint] = []
    queued = None
    for event in files.read_records(run.events):
        kind, then = event["event"], event["time"]
        if kind == "attempt_started":
            progress = files.read_record((attempt := Attempt(run, event["attempt"])).progress_file)
            # If nobody saw it end, its last sign of life is all that there is.
            alive = max([then, *(f.stat().st_mtime for f in [attempt.log(0)] if f.exists())])
            hosts, image = event.get("hosts", [event["host"]]), event.get("image")
            facts = (event["ranks"], event.get("gpus", 0), hosts, image, progress)
            stints.append(Stint(attempt.number, queued, then, progress.get("time") or alive, *facts))
        elif kind == "training" and stints:
            stints[-1].progress.setdefault("first_step", event["step"])
            stints[-1].gpus = stints[-1].gpus or stints[-1].ranks * (event["device"] == "cuda")
        elif kind == "attempt_ended" and stints:
            stints[-1].ended = then
        elif kind == "diagnosis" and stints:
            stints[-1].cause, stints[-1].evidence = event["cause"], event["evidence"]
        elif kind == "ended" and stints and stints[-1].cause is None and queued is None:
            stints[-1].cause, stints[-1].ended = event["state"], then
        if kind in ("submitted", "attempt_started") or event.get("by_slurm"):
            queued = None if kind == "attempt_started" else then
    if active_at and stints and stints[-1].cause is None:
        stints[-1].cause, stints[-1].ended = "running", active_at
    is_trainer = any("first_step" in stint.progress for stint in stints)
    for stint in stints:
        stint.seconds.update(
            {NAMES[use]: spent for use, spent in stint.progress.get("seconds", {}).items() if use in NAMES}
        )
        rest = max(0, stint.ended - stint.began - sum(stint.seconds.values()))
        stint.seconds[UNDIVIDED if not is_trainer else OTHER if stint.seconds else NAMES["startup"]] += rest
    for stint, following in pairwise(stint for stint in stints if "first_step" in stint.progress):
        _set_aside_repeated(stint, following.progress["first_step"])
    return stints


def _set_aside_repeated(stint: Stint, kept_until: int) -> None:
    first, last = stint.progress["first_step"], stint.progress.get("step", 0)
    if last > first:
        lost = min(1, max(0, last - kept_until) / (last - first))
        for use in ("training", "communication", "data"):
            stint.seconds[REPEATED] += stint.seconds[use] * lost
            stint.seconds[use] *= 1 - lost


def hours_by_use(stints: list[Stint]) -> tuple[str, dict[str, float]]:
    """The unit, and the hours. A run without GPUs is counted by its ranks."""
    on_gpus = any(stint.gpus for stint in stints)
    hours = {
        use: sum(s.seconds[use] * (s.gpus if on_gpus else s.ranks) for s in stints) / 3600 for use in REPORTED_USES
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
