"""A sweep's directory: `sweep.json`, and ordinary runs named 0, 1, 2 and so on."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.errors import DamagedError, RequestError
from launcher.runs import files, permissions, records
from launcher.runs.directory import RunDirectory
from launcher.runs.files import Record
from launcher.runs.owner import Owner
from launcher.runs.state import State, Status

FORMAT = 1
SWEEP_FILE, JOBS_FILE, SUBMITTER_FILE = "sweep.json", "jobs.jsonl", "submitter.json"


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

    def store_jobs(self, job_texts: list[str], sources: list[Path]) -> None:
        """Keep the text of each run's job file, as privately as the files `sources` that the jobs came from."""
        lines = "".join(f"{files.as_json({'job': text})}\n" for text in job_texts)
        permissions.replace_derived_file(self.path / JOBS_FILE, lines.encode(), sources)

    def write_metadata(self, name: str, settings: list[dict[str, str]], at_once: int | None, after: list[str]) -> None:
        """Write `sweep.json`. This must follow `store_jobs`, because from then on `resume` can finish the sweep.

        `settings` has each run's swept values. `at_once` limits how many runs may run together, and `after` has the
        paths of the runs that they wait for.
        """
        record = {"format": FORMAT, "name": name, "created": time.time(), "at_once": at_once, "after": after}
        files.replace_records(self.path / SWEEP_FILE, [record | {"settings": settings}])

    @contextmanager
    def submitting(self) -> Iterator[None]:
        """Record for the time of the block that this process is submitting runs. Refuse if another process is."""
        if self.is_being_submitted():
            raise RequestError(f"{self.path} is being submitted by another process. Wait for that to finish.")
        process = replace(Owner.process(os.getpid()), claimed=time.time())
        files.replace_records(self.path / SUBMITTER_FILE, [vars(process)], durable=False)
        try:
            yield
        finally:
            (self.path / SUBMITTER_FILE).unlink(missing_ok=True)

    def is_being_submitted(self) -> bool:
        with suppress(DamagedError):
            return records.read_owner(self.path / SUBMITTER_FILE).may_be_submitting()
        return False

    def planned_runs(self) -> list[RunDirectory]:
        """Return all the runs that the sweep should have, in order."""
        return [RunDirectory(self.path / str(number)) for number in range(len(self.metadata()["settings"]))]

    def runs(self) -> list[RunDirectory]:
        """Return the sweep's runs in order, except for any that were never created or have been removed."""
        return [run for run in self.planned_runs() if run.exists()]

    def jobs_of_missing_runs(self) -> dict[RunDirectory, str]:
        """Return the text of the job file of each run that the sweep should have, but lacks.

        The result is empty for a sweep of an older release, which did not keep those files.
        """
        planned, path = self.planned_runs(), self.path / JOBS_FILE
        if not path.exists() or all(run.exists() for run in planned):
            return {}
        texts = [record["job"] for record in files.read_records(path) if isinstance(record.get("job"), str)]
        if len(texts) != len(planned):
            raise DamagedError(f"{path} is damaged. Restore it from a backup, or delete it to resume the other runs.")
        return {run: text for run, text in zip(planned, texts, strict=True) if not run.exists()}

    def state(self, statuses: Sequence[Status]) -> State:
        """Return the state of the sweep whose readable runs have these `statuses`.

        The sweep is `completed` only if every run that it should have is there and has completed.
        """
        states = {status.state for status in statuses}
        if len(statuses) < len(self.metadata()["settings"]):
            states.add("failed")
        if self.is_being_submitted():
            states.add("pending")
        by_priority: tuple[State, ...] = ("running", "pending", "failed", "cancelled")
        return next((state for state in by_priority if state in states), "completed")
