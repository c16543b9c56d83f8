"""`train.profile`."""

from pathlib import Path

import torch

from launcher.runtime.hooks.hook import Hook
from launcher.runtime.reporter import Reporter

SKIPPED, RECORDED = 5, 3


class Profile(Hook):
    """A trace of a few steps, after the first ones, which compile and tune."""

    def __init__(self, file: Path, steps: range, reporter: Reporter) -> None:
        self._file, self._reporter = file, reporter
        self._steps = steps[: SKIPPED + RECORDED][-RECORDED:]
        self._profiler = torch.profiler.profile(record_shapes=True)

    def before_step(self, step: int) -> None:
        if step == self._steps[0]:
            self._profiler.start()

    def after_update(self, step: int) -> None:
        if step == self._steps[-1]:
            with self._reporter.busy():
                self._profiler.stop()
                self._profiler.export_chrome_trace(str(self._file))
            self._reporter.notice(f"A trace of steps {self._steps[0] + 1} to {step + 1}, for Perfetto: {self._file}")
