"""The runs that a submission waits for, which the user names with `--after`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from launcher.errors import RequestError
from launcher.launch import control
from launcher.runs.directory import RunDirectory, Submission
from launcher.runs.lookup import find_run_or_sweep
from launcher.runs.records import read_events
from launcher.runs.state import ACTIVE_STATES, Status
from launcher.runs.sweep import Sweep


@dataclass(frozen=True)
class Dependencies:
    """The runs that must complete before a submission starts, and that have not completed yet."""

    runs: Sequence[Status] = ()

    @classmethod
    def find(cls, references: Sequence[str]) -> "Dependencies":
        """Look up runs and sweeps by path, name or job id. Raise RequestError if a run has failed or was cancelled."""
        runs = []
        for target in map(find_run_or_sweep, references):
            runs += target.planned_runs() if isinstance(target, Sweep) else [target]
        if missing := next((run for run in runs if not run.exists()), None):
            raise RequestError(f"--after: {missing.path} is missing. Resume its sweep, or name the other runs.")
        statuses = control.statuses(runs)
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
                problem = "which is a local run or has no job id yet"
                raise RequestError(f"--after: a job cannot wait for {status.path}, {problem}. Add --local, or wait.")
        return [str(status.job_id) for status in self.runs]


NO_DEPENDENCIES = Dependencies()


def unmet_dependency(submission: Submission) -> str | None:
    """Return the path of a run that `submission` was to follow, and that has not completed since it was submitted.

    The scheduler starts a job once the awaited jobs have exited with status 0 or been forgotten, which proves nothing.
    """
    for submitted in submission.events("submitted"):
        for path in submitted.get("after", ()):
            ends = read_events((run := RunDirectory(Path(path))).events, "ended")
            # Earlier completions do not count, because a run can be resumed to train for longer.
            completions = [end["submission"] for end in ends if end["state"] == "completed"]
            awaited = [
                event["submission"]
                for event in read_events(run.events, "submitted", "attempt_started")
                if event["time"] <= submitted["time"]
            ]
            if run.exists() and max(completions, default=0) < max(awaited, default=1):
                return path
    return None
