"""What a rank reports. Every rank calls it; rank 0 alone writes to the run, and only through its attempt's fence."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.utils.tensorboard import SummaryWriter

from launcher.runs import files, metrics
from launcher.runs.directory import Attempt, RunDirectory, Submission
from launcher.script import dump_stacks_unless_called_again

BEAT_SECONDS = 0.5
BUSY_SECONDS = 3600  # after which a write or a compilation is no longer taken for progress


class Reporter:
    def __init__(self, submission: Submission, attempt: Attempt, writes: bool) -> None:
        self._submission, self._attempt, self._writes = attempt.fenced(submission), attempt, writes
        self._board: SummaryWriter | None = None
        self._progress: dict[str, Any] = {"starting": True}
        self._first: tuple[int, float] | None = None
        self._beat_at, self._beating, self._waits = 0.0, threading.Lock(), list[float]()
        threading.Thread(target=self._beat_while_busy, name="heartbeat", daemon=True).start()
        self.beat()

    @property
    def step(self) -> int:
        return self._progress.get("step", 0)

    @property
    def run(self) -> RunDirectory:
        """Through the fence."""
        return self._submission.run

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

    def begin(self, step: int, total_steps: int, validation_pending: bool) -> None:
        """Training continues after `step`. What an earlier attempt logged beyond it is taken back."""
        if self._writes:
            metrics.forget_after(self._submission.run, step, validation_pending)
            self.close()
            self._board = SummaryWriter(str(self._attempt.run.tensorboard), purge_step=step + 1, flush_secs=30)
        self._progress = {"first_step": step} | self._progress | {"step": step, "total_steps": total_steps}
        self.beat(force=True)

    def progress(self, step: int, force: bool = False) -> None:
        force = self._progress.pop("starting", False) or force
        self._progress["step"] = step
        # From the end of the first step, which may have compiled. Validating and saving count: they will come again.
        first, then = self._first = self._first or (step, time.monotonic())
        if step > first:
            self._progress["seconds_per_step"] = round((time.monotonic() - then) / (step - first), 6)
        self.beat(force)

    def report(self, **fields: Any) -> None:
        """For `status` and `ls`, with the next beat."""
        with self._beating:
            self._progress |= fields

    def beat(self, force: bool = False) -> None:
        """Tell the supervisor that the run has not hung."""
        with self._beating:
            if force or time.monotonic() >= self._beat_at:
                self._beat_at = time.monotonic() + BEAT_SECONDS
                dump_stacks_unless_called_again("starting" in self._progress)
                if self._writes:
                    report = self._progress | {"time": time.time()}
                    files.replace_records(self._attempt.progress_file, [report], durable=False)

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Around long work that is progress, but has no steps to count: compiling, and waiting for the disk."""
        self._waits.append(time.monotonic())
        try:
            yield
        finally:
            self._waits.pop()

    def _beat_while_busy(self) -> None:
        while True:
            time.sleep(BEAT_SECONDS)
            if any(time.monotonic() - began < BUSY_SECONDS for began in self._waits[-1:]):
                with suppress(OSError):  # the loop's own next beat reports it
                    self.beat()

    def metrics(self, split: str, step: int, epoch: float, values: Mapping[str, float]) -> None:
        if not self._writes:
            return
        record = {"split": split, "step": step, "epoch": epoch, "time": time.time(), **values}
        files.append_record(self._submission.run.metrics, record)
        self.say(metrics.summary(record))
        if "samples_per_second" in values:
            self.report(samples_per_second=round(values["samples_per_second"], 1))
        for name, value in values.items():
            if self._board:
                self._board.add_scalar(f"{split}/{name}", value, step)

    def histograms(self, tensors: Mapping[str, torch.Tensor]) -> None:
        if not self._board:
            return
        for name, tensor in tensors.items():
            if (values := tensor.detach().float().cpu()).isfinite().all():
                self._board.add_histogram(f"weights/{name}", values, self.step)

    def close(self) -> None:
        if self._board:
            self._board.close()
