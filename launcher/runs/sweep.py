"""A sweep's directory: `sweep.json`, and ordinary runs named 0, 1, 2 and so on."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from launcher.runs import files, records
from launcher.runs.directory import RunDirectory
from launcher.runs.files import Record
from launcher.runs.state import State, Status

FORMAT = 1
SWEEP_FILE = "sweep.json"


@dataclass(frozen=True)
class Sweep:
    path: Path

    @classmethod
    def open(cls, path: Path) -> "Sweep":
        """Return the sweep at `path`, after checking that this release can read its format."""
        (sweep := cls(path.resolve())).metadata()
        return sweep

    def exists(self) -> bool:
        return files.may_exist(self.path / SWEEP_FILE)

    def metadata(self) -> Record:
        """Return the contents of `sweep.json`."""
        return records.read(self.path / SWEEP_FILE, records.SWEEP, version=FORMAT)

    def write_metadata(self, name: str, settings: list[dict[str, str]], at_once: int | None) -> None:
        """Write `sweep.json`. `settings` has each run's swept values, and `at_once` limits how many run together."""
        (self.path / ".gitignore").write_text("*\n")
        record = {"format": FORMAT, "name": name, "created": time.time(), "at_once": at_once, "settings": settings}
        files.replace_records(self.path / SWEEP_FILE, [record])

    def runs(self) -> list[RunDirectory]:
        """Return the sweep's runs in order, except for any that the user has removed."""
        runs = (RunDirectory(self.path / str(number)) for number in range(len(self.metadata().get("settings", ()))))
        return [run for run in runs if run.exists()]


def sweep_state(statuses: Sequence[Status], has_damaged_runs: bool = False) -> State:
    """Return the state of a sweep whose runs have these statuses. It is `completed` only if all of them are."""
    states = {status.state for status in statuses} | ({"failed"} if has_damaged_runs else set())
    by_priority: tuple[State, ...] = ("running", "pending", "failed", "cancelled")
    return next((state for state in by_priority if state in states), "completed")
