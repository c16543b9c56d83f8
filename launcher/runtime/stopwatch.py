"""Measuring how much of a rank's time goes to compute, data loading and so on, without waiting for the device."""

import time
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import psutil
import torch

from launcher.runs.report.time_use import TIMED_USES


class Stopwatch:
    """Adds up a rank's time by use. A use is one of `TIMED_USES`, such as "compute" or "data".

    On a GPU, laps are marked by CUDA events, so time counts as "data" only while the GPU is idle, waiting for a batch.
    """

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        process_age = max(0.0, time.time() - psutil.Process().create_time())
        self._seconds = dict.fromkeys(TIMED_USES, 0.0) | {"startup": process_age}
        self._laps = [("", self._now())]

    def _now(self) -> Any:
        """Return a timestamp: a recorded CUDA event on a GPU, or else the clock's time in seconds."""
        if not self._on_gpu:
            return time.perf_counter()
        (event := torch.cuda.Event(enable_timing=True)).record()
        return event

    def lap(self, use: str) -> None:
        """Count the time since the previous lap towards `use`."""
        self._laps.append((use, self._now()))

    def lap_after_gradients(self, parameters: Iterable[torch.Tensor]) -> None:
        """From now on, end a "compute" lap whenever the first trainable parameter receives its gradient.

        That is the end of the backward pass. Gradients are sent during the pass, so only the wait after it is lost.
        """
        if (first := next((weight for weight in parameters if weight.requires_grad), None)) is not None:
            first.register_post_accumulate_grad_hook(lambda weight: self.lap("compute"))

    def lap_since_gradients(self, use: str) -> None:
        """Count the time since the end of the backward pass, which `lap_after_gradients` marks, towards `use`.

        If the first parameter got no gradient, there is no such mark, and the whole pass counts as "compute".
        """
        self.lap(use if self._laps[-1][0] == "compute" else "compute")

    def read(self, as_use: str | None = None) -> dict[str, float]:
        """Return the total seconds of each use so far. This waits for the device.

        With `as_use`, all laps since the previous read count towards that use instead of their own.
        """
        if self._on_gpu:
            self._laps[-1][1].synchronize()
        for (_, began), (use, ended) in pairwise(self._laps):
            self._seconds[as_use or use] += began.elapsed_time(ended) / 1000 if self._on_gpu else ended - began
        self._laps = self._laps[-1:]
        return dict(self._seconds)
