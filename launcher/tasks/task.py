"""What the trainer needs from a task."""

from collections.abc import Callable
from typing import Any, ClassVar, Protocol

import torch
from torch import nn

from launcher.data.loader import Dataset
from launcher.data.source import Source
from launcher.runtime.backend import Backend
from launcher.runtime.hooks import Hook
from launcher.runtime.learner import Batch
from launcher.spec.job import Job

Facts = dict[str, Any]  # what the data decides about the model, such as its classes. Checkpoints store it as JSON.


class Evaluator(Protocol):
    """One pass over the validation set. It owns inference, and merging the ranks' results."""

    def update(self, model: nn.Module, batch: Batch) -> None: ...

    def result(self, backend: Backend) -> dict[str, float]:
        """`loss`, `samples` and the scores, the same on every rank. A rank that saw no batch is asked too."""


class Task(Protocol):
    score: ClassVar[str]  # the result that picks the best checkpoint: higher is better
    outputs: int  # the size of the model's head

    def __init__(self, job: Job, facts: Facts, device: torch.device) -> None: ...

    @staticmethod
    def survey(
        job: Job, splits: tuple[str, ...], known: Facts | None, notice: Callable[[str], None]
    ) -> tuple[Facts, dict[str, Source]]:
        """Look at the data, on rank 0 alone. `known` is from a checkpoint that the data must agree with."""

    def dataset(self, split: str, source: Source) -> Dataset: ...

    def model(self) -> nn.Module: ...

    def pretrained_weights(self) -> dict[str, torch.Tensor]: ...

    def example_input(self) -> torch.Tensor:
        """For export: a batch of two, as the model takes it."""

    def hooks(self, steps_per_epoch: int) -> dict[str, Hook]:
        """For what `loss` does differently from step to step."""

    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        """The mean over `batch`."""

    def evaluator(self) -> Evaluator: ...
