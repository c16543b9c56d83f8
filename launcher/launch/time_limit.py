"""Deciding when the ranks must stop, so that they can save before the job's time limit."""

import time
from collections.abc import Callable

from launcher.spec.job import Job

DEFAULT_LEAD_SECONDS = 30
SIGNAL_SLACK_SECONDS = 60  # Slurm may send its warning this much earlier than it was asked to.
Period = tuple[float, float]  # when a job started and when it will be ended, in Unix seconds


def warning_lead(job: Job, limit_seconds: float) -> int:
    """Return how many seconds before the time limit the ranks must stop: time to save, but at most a quarter of it."""
    return round(min(job.launch.stop_timeout + 30, limit_seconds / 4))


def requested_lead(job: Job) -> int:
    """Return how many seconds before the time limit the scheduler is asked for a warning signal.

    Without `resources.time` the limit is the site's default, which may be minutes, and a lead that is longer than the
    job would stop it at once. The supervisor's own clock then gives a long job its full lead.
    """
    return warning_lead(job, job.resources.time * 60) if job.resources.time else DEFAULT_LEAD_SECONDS


class TimeLimit:
    """Watches for the time limit that the job really has, which the site may have set or cut.

    `period` is the job's period, or None if it has no limit. `look_up` asks for the period again, and may return None.
    """

    def __init__(self, job: Job, period: Period | None, look_up: Callable[[], Period | None]) -> None:
        self._job, self._look_up, self._period = job, look_up, period
        self.is_near = False

    def update(self, signalled: bool) -> bool:
        """Return whether the ranks must stop now. `signalled` says that a warning has come since the last call."""
        if not self.is_near and self._period:
            if self._seconds_until_stop() <= 0:
                self._period = self._look_up() or self._period  # The job may have been suspended, or given more time.
                self.is_near = self._seconds_until_stop() <= 0
            began, end = self._period
            asked = requested_lead(self._job)
            if asked > warning_lead(self._job, end - began) and end - time.time() <= asked + SIGNAL_SLACK_SECONDS:
                signalled = False  # That warning was timed for a longer limit than the job was given.
        self.is_near = self.is_near or signalled
        return self.is_near

    def _seconds_until_stop(self) -> float:
        assert self._period
        began, end = self._period
        return end - warning_lead(self._job, end - began) - time.time()
