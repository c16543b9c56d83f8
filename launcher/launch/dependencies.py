"""The runs that a submission waits for, which the user names with `--after`."""

from collections.abc import Sequence
from dataclasses import dataclass

from launcher.errors import RequestError
from launcher.launch import control
from launcher.runs.lookup import find_runs
from launcher.runs.state import ACTIVE_STATES, Status


@dataclass(frozen=True)
class Dependencies:
    """The runs that must complete before a submission starts, and that have not completed yet."""

    runs: Sequence[Status] = ()

    @classmethod
    def find(cls, references: Sequence[str]) -> "Dependencies":
        """Look up runs and sweeps by path, name or job id. Raise RequestError if a run has failed or was cancelled."""
        statuses = control.statuses([run for reference in references for run in find_runs(reference)])
        for status in statuses:
            if status.state not in (*ACTIVE_STATES, "completed"):
                advice = "Resume that run first, or the new run would never start."
                raise RequestError(f"--after: {status.path} is {status.state}. {advice}")
        return cls([status for status in statuses if status.state in ACTIVE_STATES])

    @property
    def paths(self) -> list[str]:
        return [status.path for status in self.runs]

    def job_ids(self) -> list[str]:
        """Return the runs' job ids, for a scheduler to wait for. Raise RequestError if a run is a local process."""
        for status in self.runs:
            if status.job_id is None:
                raise RequestError(f"--after: a job cannot wait for {status.path}, a local run. Add --local, or wait.")
        return [str(status.job_id) for status in self.runs]


NO_DEPENDENCIES = Dependencies()
