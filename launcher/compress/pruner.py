"""A way to choose the channels that go, and the simplest one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from launcher.compress.channels import Channels
from launcher.compress.trim import filters_of, keeping
from launcher.runtime.distributed.backend import Backend
from launcher.runtime.hooks.hook import Hook
from launcher.spec.job import Job


@dataclass(frozen=True)
class PruningContext:
    job: Job
    channels: Channels
    model: nn.Module
    parameters: dict[str, torch.Tensor]  # those that the optimizer updates
    multipliers: dict[str, float]  # of their rates, where not 1
    backend: Backend
    steps_per_epoch: int
    peak_rate: float
    exercise: Callable[[], None]  # runs the model on some training samples, on this rank alone

    @property
    def last_step(self) -> int:
        epochs = self.job.compress.epochs or 2 * self.job.train.epochs / 3
        return max(1, round(epochs * self.steps_per_epoch))


class Pruner(Hook, ABC):
    """Every rank comes to the same choice."""

    def __init__(self, setting: PruningContext) -> None:
        self._setting, self._groups, self._options = setting, setting.channels.groups, setting.job.compress

    def start(self) -> str | None:
        """In place of `load_state_dict`, for a run with no checkpoint. Returns what the user should know."""
        return None

    @abstractmethod
    def is_over(self, steps_done: int) -> bool: ...

    @abstractmethod
    def merge_targets(self) -> list[torch.Tensor]:
        """For `trimming`."""

    def objection(self, change: float) -> str | None:
        """To a trim that would change the model's outputs by so much."""
        return None


class Magnitude(Pruner):
    """The filters with the smallest L1 norms go at once (Li et al. 2017): the yardstick for the others."""

    def is_over(self, steps_done: int) -> bool:
        return True

    def merge_targets(self) -> list[torch.Tensor]:
        state, merge_targets = self._setting.model.state_dict(), []
        for group, count in zip(self._groups, self._setting.channels.evenly_narrowed(self._options), strict=True):
            norms = filters_of(state, group).abs().sum(1).view(group.blocks, -1)
            places = norms.argsort(dim=1, descending=True, stable=True).argsort(1)
            merge_targets.append(keeping(places < count // group.blocks))
        return merge_targets
