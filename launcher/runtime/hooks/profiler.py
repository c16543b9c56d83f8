"""Recording a torch profiler trace, for the option `train.profile`."""

from pathlib import Path

import torch

from launcher.runtime.hooks.hook import Hook
from launcher.runtime.reporter import Reporter

SKIPPED_STEPS, RECORDED_STEPS = 5, 3


class Profile(Hook):
    """Writes a Chrome trace of a few of `steps` to `file`.

    The first steps are skipped if there are enough, because they include compilation and cuDNN's tuning.
    """

    def __init__(self, file: Path, steps: range, reporter: Reporter) -> None:
        self._file, self._reporter = file, reporter
        self._steps = steps[: SKIPPED_STEPS + RECORDED_STEPS][-RECORDED_STEPS:]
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
