"""The learning rate as a function of the step."""

import math
from collections.abc import Callable

import torch

from launcher.runtime.hooks.hook import Hook
from launcher.spec.options.optimizer import Schedule


def _cosine(done: float) -> float:
    return (1 + math.cos(math.pi * done)) / 2


def _two_cosines(epoch: float, epochs: int) -> float:
    done = epoch / epochs
    return _cosine(done) if done < 2 / 3 else _cosine(2 / 3) * _cosine(3 * done - 2)


def _skipping_cosine(epoch: float, epochs: int) -> float:
    """Over 60 epochs more, of which 60, 62, ... 178 are left out."""
    return _cosine((epoch + min(60, max(0, math.floor(epoch) - 59))) / (epochs + 60))


# From 1 towards 0. Given the options, the epochs done and planned, and the fraction done of what follows the warm-up.
SCHEDULES: dict[str, Callable[[Schedule, float, int, float], float]] = {
    "constant": lambda options, epoch, epochs, done: 1,
    "step": lambda options, epoch, epochs, done: options.gamma ** math.floor(epoch / (options.period or 30) + 1e-9),
    "multistep": lambda options, epoch, epochs, done: options.gamma ** sum(epoch >= m for m in options.milestones),
    "exponential": lambda options, epoch, epochs, done: options.gamma ** (epoch / (options.period or 1)),
    "linear": lambda options, epoch, epochs, done: 1 - done,
    "polynomial": lambda options, epoch, epochs, done: (1 - done) ** options.power,
    "cosine": lambda options, epoch, epochs, done: _cosine(done),
    "two-cosines": lambda options, epoch, epochs, done: _two_cosines(epoch, epochs),
    "skipping-cosine": lambda options, epoch, epochs, done: _skipping_cosine(epoch, epochs),
}


def rate_factor(options: Schedule, step: int, steps_per_epoch: int, epochs: int) -> float:
    warmup = round(options.warmup_epochs * steps_per_epoch)
    if step < warmup:
        return options.warmup_from + (1 - options.warmup_from) * (step + 1) / warmup
    if options.per == "epoch":
        step = max(warmup, step - step % steps_per_epoch)
    done = (step - warmup) / (epochs * steps_per_epoch - warmup)
    factor = SCHEDULES[options.name](options, step / steps_per_epoch, epochs, done)
    by_gamma = options.name in ("step", "multistep", "exponential")
    return max(options.final, factor) if by_gamma else options.final + (1 - options.final) * factor


class LearningRate(Hook):
    def __init__(self, optimizer: torch.optim.Optimizer, options: Schedule, steps_per_epoch: int, epochs: int) -> None:
        self._peaks = [(group, group["lr"]) for group in optimizer.param_groups]
        self._factor = lambda step: rate_factor(options, step, steps_per_epoch, epochs)

    def before_step(self, step: int) -> None:
        for group, peak in self._peaks:
            group["lr"] = peak * self._factor(step)
