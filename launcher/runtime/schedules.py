"""The learning rate as a function of the step."""

import math
from collections.abc import Callable

import torch

from launcher.runtime.hooks import Hook
from launcher.spec.training import Schedule

# The fraction of the peak rate, given the options, the epochs done, and the fraction done of what follows the warm-up.
SCHEDULES: dict[str, Callable[[Schedule, float, float], float]] = {
    "cosine": lambda options, epoch, done: (1 + math.cos(math.pi * done)) / 2,
    "multistep": lambda options, epoch, done: options.gamma ** sum(epoch >= mark for mark in options.milestones),
}


def rate_factor(options: Schedule, step: int, steps_per_epoch: int, epochs: int) -> float:
    warmup = round(options.warmup_epochs * steps_per_epoch)
    if step < warmup:
        return (step + 1) / warmup
    done = (step - warmup) / (epochs * steps_per_epoch - warmup)
    return SCHEDULES[options.name](options, step / steps_per_epoch, done)


class LearningRate(Hook):
    def __init__(self, optimizer: torch.optim.Optimizer, options: Schedule, steps_per_epoch: int, epochs: int) -> None:
        self._peaks = [(group, group["lr"]) for group in optimizer.param_groups]
        self._factor = lambda step: rate_factor(options, step, steps_per_epoch, epochs)

    def before_step(self, step: int) -> None:
        for group, peak in self._peaks:
            group["lr"] = peak * self._factor(step)
