"""What a rank reports. Every rank calls it; rank 0 alone writes to the run."""

import time
from collections.abc import Mapping
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from launcher.runs import files, metrics
from launcher.runs.directory import Attempt, Submission

PROGRESS_SECONDS = 1


class Journal:
    def __init__(self, submission: Submission, attempt: Attempt, writes: bool) -> None:
        self._submission, self._attempt, self._writes = submission, attempt, writes
        self._board: SummaryWriter | None = None
        self._progress_at = 0.0

    def say(self, message: str) -> None:
        """For this rank's log."""
        print(time.strftime("%H:%M:%S"), message, flush=True)

    def event(self, name: str, **details: Any) -> None:
        if self._writes:
            self._submission.record(name, attempt=self._attempt.number, **details)

    def notice(self, message: str) -> None:
        """Something that the user should know: logged, recorded, and shown by `--wait`."""
        if self._writes:
            self.say(message)
            self.event("notice", message=message)

    def begin(self, step: int, total_steps: int) -> None:
        """Training continues after `step`. What an earlier attempt logged beyond it is taken back."""
        if self._writes:
            metrics.forget_after(self._attempt.run, step)
            self._board = SummaryWriter(str(self._attempt.run.tensorboard), purge_step=step + 1, flush_secs=30)
        self.progress(step, total_steps, force=True)

    def progress(self, step: int, total_steps: int, force: bool = False) -> None:
        if self._writes and (force or time.monotonic() >= self._progress_at):
            self._progress_at = time.monotonic() + PROGRESS_SECONDS
            report = {"step": step, "total_steps": total_steps, "time": time.time()}
            files.replace_records(self._attempt.progress_file, [report], durable=False)

    def metrics(self, split: str, step: int, epoch: float, values: Mapping[str, float]) -> None:
        if not self._writes:
            return
        record = {"split": split, "step": step, "epoch": epoch, "time": time.time(), **values}
        files.append_record(self._attempt.run.metrics, record)
        self.say(metrics.summary(record))
        for name, value in values.items():
            if self._board:
                self._board.add_scalar(f"{split}/{name}", value, step)

    def close(self) -> None:
        if self._board:
            self._board.close()
