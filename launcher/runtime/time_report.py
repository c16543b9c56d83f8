"""Telling where the ranks' time goes, and warning when they starve for data."""

import socket
from collections.abc import Callable

import torch

from launcher.runs.report.time_use import shares
from launcher.runtime.distributed.backend import Backend
from launcher.runtime.reporter import Reporter
from launcher.runtime.stopwatch import Stopwatch

STARVING = 0.15  # of a rank's time in training steps
WINDOW_SECONDS = 5


class TimeReport:
    def __init__(
        self, watch: Stopwatch, remedy: Callable[[], str], device: torch.device, backend: Backend, reporter: Reporter
    ) -> None:
        self._watch, self._remedy, self._device, self._backend, self._reporter = (
            watch,
            remedy,
            device,
            backend,
            reporter,
        )
        self._before: dict[str, float] | None = None
        self._warned = False

    def update(self) -> None:
        """On every rank, at a step that waits for the device anyway."""
        own = self._watch.read()
        totals = self._backend.sum(torch.tensor(list(own.values()), device=self._device)).tolist()
        self._mean = {use: round(total / self._backend.world.size, 3) for use, total in zip(own, totals, strict=True)}
        self._reporter.report(seconds=self._mean)
        if not self._warned:
            self._look_for_starving(own)

    def conclude(self) -> None:
        self.update()
        self._reporter.beat(force=True)
        self._reporter.notice(shares(self._mean))

    def _look_for_starving(self, own: dict[str, float]) -> None:
        # Not by the mean: to the ranks that wait for a starving one, the time looks like communication.
        before = self._before = self._before or own
        spent = {use: own[use] - before[use] for use in ("data", "compute", "communication")}
        waiting = 0.0
        if sum(spent.values()) >= WINDOW_SECONDS:
            waiting, self._before = spent["data"] / sum(spent.values()), own
        if self._backend.any([waiting > STARVING])[0]:
            worst, rank, host = max(self._backend.gather((waiting, self._backend.world.rank, socket.gethostname())))
            self._reporter.notice(
                f"Starving: rank {rank} on {host} waits for data {worst:.0%} of the time. {self._remedy()}"
            )
            self._warned = True
