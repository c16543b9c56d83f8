"""Reporting where the ranks' time goes, and warning when a rank waits too long for data."""

import socket
from collections.abc import Callable

import torch

from launcher.runs.report.time_use import format_time_shares
from launcher.runtime.distributed.backend import Backend
from launcher.runtime.reporter import Reporter
from launcher.runtime.stopwatch import Stopwatch

MAX_DATA_WAIT_SHARE = 0.15  # A rank that waits for data for more than this share of its steps' time is reported.
WINDOW_SECONDS = 5  # The share is measured over at least this much time.


class TimeReport:
    """Reports how the ranks' time divides among data, compute and so on. Every rank makes the same calls.

    `advice` returns what to tell the user if a rank waits too long for data.
    """

    def __init__(
        self,
        stopwatch: Stopwatch,
        advice: Callable[[], str],
        device: torch.device,
        backend: Backend,
        reporter: Reporter,
    ) -> None:
        self._stopwatch, self._advice, self._device = stopwatch, advice, device
        self._backend, self._reporter = backend, reporter
        self._window_start: dict[str, float] | None = None  # The stopwatch's reading when the current window began.
        self._warned = False

    def update(self) -> None:
        """Report the ranks' mean seconds on data, compute and so on. This waits for the device, so call it rarely."""
        seconds = self._stopwatch.read()
        totals = self._backend.sum(torch.tensor(list(seconds.values()), device=self._device)).tolist()
        ranks = self._backend.world.size
        self._mean_seconds = {use: round(total / ranks, 3) for use, total in zip(seconds, totals, strict=True)}
        self._reporter.report(seconds=self._mean_seconds)
        if not self._warned:
            self._warn_if_starving(seconds)

    def conclude(self) -> None:
        """Report the final times, and tell the user what share went to data, compute and so on."""
        self.update()
        self._reporter.beat(force=True)
        self._reporter.notice(format_time_shares(self._mean_seconds))

    def _warn_if_starving(self, seconds: dict[str, float]) -> None:
        """Warn if any rank spent too much of its last window waiting for data. `seconds` is this rank's reading."""
        # The mean over ranks would hide a slow rank, because the others count their wait for it as communication.
        start = self._window_start = self._window_start or seconds
        spent = {use: seconds[use] - start[use] for use in ("data", "compute", "communication")}
        wait_share = 0.0
        if sum(spent.values()) >= WINDOW_SECONDS:
            wait_share, self._window_start = spent["data"] / sum(spent.values()), seconds
        if self._backend.any([wait_share > MAX_DATA_WAIT_SHARE])[0]:
            worst, rank, host = max(self._backend.gather((wait_share, self._backend.world.rank, socket.gethostname())))
            self._reporter.notice(
                f"Starving: rank {rank} on {host} waits for data {worst:.0%} of the time. {self._advice()}"
            )
            self._warned = True
