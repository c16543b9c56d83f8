"""Where a run's time went."""

from collections import Counter
from collections.abc import Mapping

from launcher.runs import files
from launcher.runs.directory import Attempt, RunDirectory

USES = ("compute", "data", "communication", "checkpoint", "validation", "startup")


def seconds_of(run: RunDirectory) -> dict[str, float]:
    """Over all attempts. Empty for a command, and before the first step."""
    total = Counter[str]()
    for number in range(run.last_attempt().number):
        total.update(files.read_record(Attempt(run, number + 1).progress_file).get("seconds", {}))
    return dict(total)


def shares(seconds: Mapping[str, float]) -> str:
    total = sum(seconds.values()) or 1
    return "Time: " + ", ".join(f"{seconds.get(use, 0) / total:.0%} {use}" for use in USES) + "."
