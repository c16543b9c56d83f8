"""The training loop. It knows no task and no backend by name, and waits for the device only when it logs."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from launcher.runtime.journal import Journal
from launcher.runtime.learner import Batch, Learner
from launcher.runtime.saver import Saver
from launcher.runtime.stopping import StopRequest


@dataclass(frozen=True)
class Course:
    """Steps are counted as they are completed."""

    start: int
    end: int
    steps_per_epoch: int
    batch_size: int
    log_every: int


def train(
    learner: Learner,
    batches: Iterator[Batch],
    validate: Callable[[], dict[str, float]],
    course: Course,
    journal: Journal,
    saver: Saver,
    stop: StopRequest,
) -> bool:
    """Returns whether the course was finished. Either way, its last step has been saved."""
    backend = learner.backend
    losses: list[torch.Tensor] = []
    since = time.perf_counter()
    for step in range(course.start + 1, course.end + 1):
        losses.append(learner.learn(step - 1, batches))
        stopping, save_due = backend.any([stop.is_set(), saver.is_due(step)])
        epoch = step / course.steps_per_epoch
        validating = step % course.steps_per_epoch == 0 or step == course.end
        if validating or stopping or step % course.log_every == 0 or step == course.start + 1:
            loss = backend.sum(torch.stack(losses).mean()).item()
            speed = len(losses) * course.batch_size / (time.perf_counter() - since)
            rate = learner.optimizer.param_groups[0]["lr"]
            journal.metrics("train", step, epoch, {"loss": loss, "lr": rate, "samples_per_second": speed})
            losses, since = [], time.perf_counter()
        journal.progress(step, course.end, force=validating or stopping)

        paused = time.perf_counter()
        best = False
        if validating:
            scores = validate()
            journal.metrics("val", step, epoch, scores)
            best = saver.note_scores(scores)
        if best or save_due or stopping or step == course.end:
            saver.save(step, best)
        since += time.perf_counter() - paused
        if stopping:
            return step == course.end
    return True
