"""A sweep's directory: `sweep.json`, and ordinary runs named 0, 1, 2 and so on."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from launcher.errors import RequestError
from launcher.runs import files
from launcher.runs.directory import RunDirectory
from launcher.runs.files import Record
from launcher.runs.state import State, Status

FORMAT = 1
ABOUT = "sweep.json"


@dataclass(frozen=True)
class Sweep:
    path: Path

    @classmethod
    def open(cls, path: Path) -> "Sweep":
        sweep = cls(path.resolve())
        if (found := sweep.about().get("format")) != FORMAT:
            raise RequestError(f"{path}/{ABOUT} has format {found}, but this release reads {FORMAT}. Upgrade launcher.")
        return sweep

    def exists(self) -> bool:
        return (self.path / ABOUT).is_file()

    def about(self) -> Record:
        return files.read_record(self.path / ABOUT)

    def describe(self, name: str, settings: list[dict[str, str]], at_once: int | None) -> None:
        (self.path / ".gitignore").write_text("*\n")
        about = {"format": FORMAT, "name": name, "created": time.time(), "at_once": at_once, "settings": settings}
        files.replace_records(self.path / ABOUT, [about])

    def runs(self) -> list[RunDirectory]:
        """But for those that the user has removed."""
        every = (RunDirectory(self.path / str(number)) for number in range(len(self.about().get("settings", ()))))
        return [run for run in every if run.exists()]

    def job_ids(self) -> list[str]:
        return [job_id.partition("_")[0] for run in self.runs() for job_id in run.job_ids() if "_" in job_id]


def state_of(statuses: Sequence[Status]) -> State:
    states = {status.state for status in statuses}
    order: tuple[State, ...] = ("running", "pending", "failed", "cancelled")
    return next((state for state in order if state in states), "completed")
