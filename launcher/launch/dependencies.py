"""`--after`: runs that start when others have completed."""

from collections.abc import Sequence
from dataclasses import dataclass

from launcher.errors import RequestError
from launcher.launch import control
from launcher.runs.lookup import find_runs
from launcher.runs.state import ACTIVE, Status


@dataclass(frozen=True)
class Dependencies:
    """The runs that have yet to complete."""

    runs: Sequence[Status] = ()

    @classmethod
    def of(cls, references: Sequence[str]) -> "Dependencies":
        statuses = control.statuses([run for reference in references for run in find_runs(reference)])
        for status in statuses:
            if status.state not in (*ACTIVE, "completed"):
                raise RequestError(
                    f"--after: {status.path} is {status.state}, so this would never start. Resume it first."
                )
        return cls([status for status in statuses if status.state in ACTIVE])

    @property
    def paths(self) -> list[str]:
        return [status.path for status in self.runs]

    def job_ids(self) -> list[str]:
        for status in self.runs:
            if status.job_id is None:
                raise RequestError(f"--after: Slurm cannot wait for {status.path}, a local run. Add --local, or wait.")
        return [str(status.job_id) for status in self.runs]
