"""Dividing a rank's time among its uses, without waiting for the device."""

import time
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import psutil
import torch

from launcher.runs.report.time_use import TIMED_USES


class Stopwatch:
    """On a GPU the laps are events in its stream, so time counts as `data` only while the GPU stands idle for it."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._seconds = dict.fromkeys(TIMED_USES, 0.0) | {
            "startup": max(0.0, time.time() - psutil.Process().create_time())
        }
        self._laps = [("", self._now())]

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        (event := torch.cuda.Event(enable_timing=True)).record()
        return event

    def lap(self, use: str) -> None:
        """The time since the last lap went to `use`."""
        self._laps.append((use, self._now()))

    def lap_after_gradients(self, parameters: Iterable[torch.Tensor]) -> None:
        """Gradients are sent during the backward pass. Only the wait after it, at the first layer, is lost time."""
        if (first := next((weight for weight in parameters if weight.requires_grad), None)) is not None:
            first.register_post_accumulate_grad_hook(lambda weight: self.lap("compute"))

    def lap_since_gradients(self, use: str) -> None:
        """If the first layer had no gradient, the whole pass counts as compute."""
        self.lap(use if self._laps[-1][0] == "compute" else "compute")

    def read(self, as_use: str | None = None) -> dict[str, float]:
        """The seconds so far. It waits for the device. With `as_use`, the new laps all count as that."""
        if self._on_gpu:
            self._laps[-1][1].synchronize()
        for (_, began), (use, ended) in pairwise(self._laps):
            self._seconds[as_use or use] += began.elapsed_time(ended) / 1000 if self._on_gpu else ended - began
        self._laps = self._laps[-1:]
        return dict(self._seconds)
