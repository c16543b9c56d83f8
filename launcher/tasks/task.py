"""What the trainer needs from a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Protocol

import torch
from torch import nn

from launcher.data.decode import Pixels
from launcher.data.loader import Dataset
from launcher.data.normalize import Normalize
from launcher.runtime.distributed.backend import Backend
from launcher.runtime.distributed.parallel_map import ParallelMap
from launcher.runtime.hooks.hook import Hook
from launcher.runtime.learner import Batch
from launcher.spec.class_file import read_classes
from launcher.spec.job import Job
from launcher.spec.options.training import Data
from launcher.spec.tasks import task_spec
from launcher.tasks.prediction_writer import PredictionWriter

DataFacts = dict[str, Any]  # what the data decides about the model, such as its classes. Checkpoints store it as JSON.
Notice = Callable[[str], None]
ScanResult = tuple[
    DataFacts, dict[str, Any]
]  # with what `dataset` needs for each split, which is pickled to every rank


class Evaluator(Protocol):
    """One pass over the validation set. It owns inference, and merging the ranks' results."""

    def update(self, model: nn.Module, batch: Batch) -> None: ...

    def result(self, backend: Backend) -> dict[str, float]:
        """`loss`, `samples` and the scores, the same on every rank. A rank that saw no batch is asked too."""


class Task(ABC):
    score: str  # the result that picks the best checkpoint: higher is better
    outputs: int  # the size of the model's head
    heads: Callable[[nn.Module], list[str]] | None = None  # where there are several
    any_size = False  # the model takes images of any height and width

    def __init__(self, job: Job, facts: DataFacts, device: torch.device) -> None:
        self._job, self._device, self._classes = job, device, facts.get("classes", [])
        self._normalize = Normalize(job.data.mean, job.data.std, job.train.channels_last, device)

    @staticmethod
    @abstractmethod
    def scan_data(
        job: Job, splits: tuple[str, ...], known: DataFacts | None, notice: Notice, parallel_map: ParallelMap
    ) -> ScanResult:
        """Look at the data, on rank 0 alone. `known` is from a checkpoint that the data must agree with.

        What opens every file goes through `parallel_map`.
        """

    @abstractmethod
    def dataset(self, split: str, source: Any) -> Dataset: ...

    @abstractmethod
    def model(self) -> nn.Module: ...

    @abstractmethod
    def pretrained_weights(self, model: nn.Module) -> dict[str, torch.Tensor]: ...

    @abstractmethod
    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        """The mean over `batch`."""

    @abstractmethod
    def evaluator(self, dataset: Any, prediction_writer: PredictionWriter) -> Evaluator: ...

    def hooks(self, steps_per_epoch: int) -> dict[str, Hook]:
        """For what `loss` does differently from step to step."""
        return {}

    def example_input(self) -> torch.Tensor:
        """A batch of two, as the model takes it."""
        return torch.zeros(2, 3, self._job.data.image_size, self._job.data.image_size)

    def deployed(self, model: nn.Module) -> nn.Module:
        """For export: with whatever turns its outputs into predictions."""
        return model

    def _augmentation(self) -> Callable[[Pixels, int], None] | None:
        if not self._job.augment.changes_pixels:
            return None
        from launcher.data.augment import Augmentation  # torchvision takes a second to import

        return Augmentation(self._job.augment, self._job.data.mean)


def task_named(name: str) -> type[Task]:
    """Import and return the class that trains the task `name`."""
    return resolve_name(task_spec(name).implementation)


def listed_classes(data: Data, known: DataFacts | None) -> tuple[list[str], str] | None:
    """The classes in label order and where they come from, unless the data itself is to decide."""
    if data.classes:
        return read_classes(Path(data.classes)), data.classes
    return (known["classes"], "the checkpoint") if known else None
