"""The Python API: load a job, submit it, read a run."""

import os
import time
import warnings
from pathlib import Path
from typing import Any

from launcher.errors import RequestError
from launcher.launch import control
from launcher.launch.allocation import Machine
from launcher.launch.placement import place
from launcher.launch.submit import submit_new
from launcher.runs import files
from launcher.runs.lookup import find_run
from launcher.runs.state import ACTIVE, Status
from launcher.spec.job import Job
from launcher.spec.parse.load import load_job

__all__ = ["Job", "RequestError", "Run", "Status", "load_job", "submit"]


class Run:
    """An existing run, by its path, or by its name or job id under `./runs`."""

    def __init__(self, run: str | os.PathLike[str]) -> None:
        self._directory = find_run(os.fspath(run))

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def path(self) -> Path:
        return self._directory.path

    def status(self) -> Status:
        return control.status(self._directory)

    def metrics(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl` so far."""
        return files.read_records(self._directory.metrics)

    def wait(self, timeout: float | None = None) -> Status:
        """The final status. After `timeout` seconds, raises TimeoutError and leaves the run going."""
        began = time.monotonic()
        for status in control.watch(self._directory):
            if status.state in ACTIVE and timeout is not None and time.monotonic() - began > timeout:
                raise TimeoutError(f"{self.path} is still {status.state} after {timeout} s.")
        return status

    def cancel(self) -> Status:
        return control.cancel(self._directory)


def submit(job: Job, *, run_dir: str | os.PathLike[str] | None = None, local: bool = False) -> Run:
    """Start `job` as `launcher submit` does, and return at once. What had to be changed is given as warnings."""
    placed, notices = place(job, Machine.here(job), local)
    submission = submit_new(placed, notices, None if run_dir is None else Path(run_dir))
    for event in submission.events():
        if event["event"] == "notice":
            warnings.warn(event["message"], stacklevel=2)
    return Run(submission.run.path)
