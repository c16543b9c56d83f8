"""The interface of a pruning method, and the simplest such method: pruning by magnitude."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from launcher.compress.channels import Channels
from launcher.compress.trim import filter_matrix, targets_from_mask
from launcher.runtime.distributed.backend import Backend
from launcher.runtime.hooks.hook import Hook
from launcher.spec.job import Job


@dataclass(frozen=True)
class PruningContext:
    """What a pruner needs from the run that it is part of."""

    job: Job
    channels: Channels
    model: nn.Module
    parameters: dict[str, torch.Tensor]  # The tensors that the optimizer updates, by name.
    multipliers: dict[str, float]  # A parameter's learning-rate multiplier, where that is not 1.
    backend: Backend
    steps_per_epoch: int
    peak_rate: float  # The learning rate that the schedule multiplies.
    run_on_samples: Callable[[], None]  # Runs the model on some training samples, on the calling rank alone.

    @property
    def last_step(self) -> int:
        """The number of steps that pruning may take: `compress.epochs`, or else two thirds of the training."""
        epochs = self.job.compress.epochs or 2 * self.job.train.epochs / 3
        return max(1, round(epochs * self.steps_per_epoch))


class Pruner(Hook, ABC):
    """A hook that chooses which channels to remove. Every rank must come to the same choice."""

    def __init__(self, context: PruningContext) -> None:
        self._context = context
        self._groups = context.channels.groups
        self._options = context.job.compress

    def start(self) -> str | None:
        """Set up a run that has no checkpoint, in place of `load_state_dict`. Return a notice for the user, or None."""
        return None

    @abstractmethod
    def is_over(self, steps_done: int) -> bool:
        """Return whether the pruning phase should end, so that the model is trimmed and then fine-tuned."""

    @abstractmethod
    def merge_targets(self) -> list[torch.Tensor]:
        """Return a tensor for each group that says, for each channel, which channel replaces it.

        A channel that stays names itself, one that is merged names its twin, and one that is dropped has DROPPED.
        """

    def reason_not_to_trim(self, output_change: float) -> str | None:
        """Return a message that says why the model should not be trimmed yet, or None if it may be.

        `output_change` is the most that trimming would change any output of the model, on a trial batch.
        """
        return None


class MagnitudePruner(Pruner):
    """Drops the filters with the smallest L1 norms, at once (Li et al. 2017). It is the other methods' baseline."""

    def is_over(self, steps_done: int) -> bool:
        return True

    def merge_targets(self) -> list[torch.Tensor]:
        state, targets = self._context.model.state_dict(), []
        for group, count in zip(self._groups, self._context.channels.uniform_kept_counts(self._options), strict=True):
            norms = filter_matrix(state, group).abs().sum(1).view(group.blocks, -1)
            ranking = norms.argsort(dim=1, descending=True, stable=True).argsort(1)
            targets.append(targets_from_mask(ranking < count // group.blocks))
        return targets
