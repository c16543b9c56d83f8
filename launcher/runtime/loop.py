"""The training loop. It knows no task and no backend by name, and waits for the device only when it logs."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain

import torch

from launcher.runtime.checkpoint.saver import Saver
from launcher.runtime.divergence import Divergence
from launcher.runtime.learner import Batch, Learner
from launcher.runtime.reporter import Journal
from launcher.runtime.stop_request import StopRequest
from launcher.runtime.time_report import TimeReport


@dataclass(frozen=True)
class Course:
    """Steps are counted as they are completed."""

    start: int
    end: int
    steps_per_epoch: int
    batch_size: int
    log_every: int
    owes_validation: bool = False  # an earlier attempt was stopped in the validation of `start`
    validate_every: int = 1  # epochs
    hands_over: Callable[[int], bool] = lambda step: False  # to another call of the loop, which validates and saves

    def validates(self, step: int) -> bool:
        return step % (self.validate_every * self.steps_per_epoch) == 0 or step == self.end

    def logs(self, step: int) -> bool:
        return step % self.log_every == 0 or step % self.steps_per_epoch == 0 or step in (self.start + 1, self.end)


def train(
    learner: Learner,
    batches: Iterator[Batch],
    validate: Callable[[StopRequest], dict[str, float] | None],
    course: Course,
    journal: Journal,
    saver: Saver,
    stop: StopRequest,
    times: TimeReport,
) -> bool:
    """Returns whether the course was finished. Its last step has been given to `saver`, unless it hands over."""

    backend, watch = learner.backend, learner.watch

    def validate_and_save(step: int, save: bool) -> bool:
        scores = validate(stop)
        watch.lap("validation")
        if scores is None:
            saver.save(step, owes_validation=True)
        else:
            journal.metrics("val", step, step / course.steps_per_epoch, scores)
            if (best := saver.note_scores(scores)) or save:
                saver.save(step, best=best)
        watch.lap("checkpoint")
        return scores is not None

    if course.owes_validation and not validate_and_save(course.start, save=True):
        return False
    losses: list[torch.Tensor] = []
    divergence = Divergence()
    if course.start < course.end:
        watch.read()
        first = next(batches)
        learner.rehearse(first)
        watch.lap("startup")
        watch.read(as_use="startup")
        batches = chain([first], batches)
    since = time.perf_counter()
    for step in range(course.start + 1, course.end + 1):
        losses.append(learner.learn(step - 1, batches))
        stopping, save_due = backend.any([stop.is_set(), saver.is_due(step)])
        watch.lap("communication")
        handing_over = course.hands_over(step)
        validating = course.validates(step) and not handing_over
        if stopping or handing_over or course.logs(step):
            means = backend.sum(torch.stack(losses)).tolist()
            speed = len(losses) * course.batch_size / (time.perf_counter() - since)
            values = {
                "loss": sum(means) / len(means),
                "lr": learner.optimizer.param_groups[0]["lr"],
                "samples_per_second": speed,
            }
            for hook in learner.hooks:
                values |= hook.figures()
            journal.metrics("train", step, step / course.steps_per_epoch, values)
            divergence.note(means)
            learner.precision.check()
            times.update()
            losses, since = [], time.perf_counter()
        journal.progress(step, force=validating or stopping)

        if handing_over and not stopping:
            break
        paused = time.perf_counter()
        if stopping or (save_due and not validating):
            saver.save(step, owes_validation=validating)
            watch.lap("checkpoint")
        if stopping or (validating and not validate_and_save(step, save=save_due or step == course.end)):
            return False
        since += time.perf_counter() - paused
    return True
