"""A user's task, as docs/own-task.md describes it, in the shape that the trainer needs."""

from collections import Counter
from functools import cached_property
from typing import Any

import torch
from torch import nn

from launcher.data.loader import Dataset
from launcher.errors import RequestError
from launcher.models.build import import_user_object
from launcher.runs.metrics import POSITION
from launcher.runtime.distributed.backend import Backend
from launcher.runtime.distributed.parallel_map import ParallelMap
from launcher.runtime.learner import Batch
from launcher.spec.job import Job
from launcher.tasks.own.dataset import OwnSamples, as_given, seed_generators
from launcher.tasks.prediction_writer import PredictionWriter
from launcher.tasks.task import DataFacts, Notice, ScanResult, Task

NEEDED = ("score", "dataset", "model", "loss", "scores")


class OwnTask(Task):
    outputs = -1  # no layer is taken for a head
    any_size = True

    def __init__(self, job: Job, facts: DataFacts, device: torch.device) -> None:
        super().__init__(job, facts, device)
        seed_generators(job.train.seed)
        try:
            self._own = import_user_object(job.task, "task")(job, **job.task_args)
        except TypeError as error:
            if "argument" not in str(error):
                raise
            raise RequestError(
                f"task_args: {job.task} is called with the job and {job.task_args}, but {error}."
            ) from None
        if lacking := [name for name in NEEDED if not hasattr(self._own, name)]:
            raise RequestError(f"task: {job.task} has no {' and no '.join(lacking)}. jobs/deblurring.py is an example.")
        self.score = self._own.score
        if self.score in ("loss", "samples", *POSITION):
            raise RequestError(f"task: the score of {job.task} is {self.score}. Name one for which higher is better.")

    @staticmethod
    def scan_data(
        job: Job, splits: tuple[str, ...], known: DataFacts | None, notice: Notice, parallel_map: ParallelMap
    ) -> ScanResult:
        return {}, dict.fromkeys(splits)

    def dataset(self, split: str, source: Any) -> Dataset:
        seed_generators(self._job.train.seed)  # alike for both splits, which may be the two parts of one random split
        samples = self._own.dataset(split)
        if not hasattr(samples, "__len__") or not len(samples):
            raise RequestError(
                f"task: the {split} dataset of {self._job.task} is empty, or has no length. Check the data."
            )
        return OwnSamples(samples, getattr(self._own, "val_batch_size", None))

    def model(self) -> nn.Module:
        return self._own.model()

    def pretrained_weights(self, model: nn.Module) -> dict[str, torch.Tensor]:
        raise RequestError(f"model.weights: {self._job.task} has no published weights. Give a file or a run.")

    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        return self._own.loss(model, as_given(batch))

    def evaluator(self, dataset: Any, prediction_writer: PredictionWriter) -> "Means":
        return Means(self._own, prediction_writer)

    def example_input(self) -> torch.Tensor:
        return self._own.example_input() if hasattr(self._own, "example_input") else self._images

    @cached_property
    def _images(self) -> torch.Tensor:
        images = super().example_input()
        try:
            with torch.no_grad():
                self.model().eval()(images)
        except (RuntimeError, TypeError, ValueError, AssertionError):
            raise RequestError(
                f"task: the model of {self._job.task} does not take images of {list(images.shape)}. "
                "Give the task a method example_input, which returns a batch of two."
            ) from None
        return images


class Means:
    """Of each score, over all samples."""

    def __init__(self, task: Any, prediction_writer: PredictionWriter) -> None:
        self._task, self._prediction_writer, self._sums = task, prediction_writer, Counter[str]()

    def update(self, model: nn.Module, batch: Batch) -> None:
        given, count = as_given(batch), len(batch["index"])
        scores = dict(self._task.scores(model, given))
        if "loss" not in scores:
            scores["loss"] = self._task.loss(model, given).expand(count)
        if self._task.score not in scores:
            raise RequestError(f"task: its score is {self._task.score}, but `scores` returns {', '.join(scores)}.")
        for name, values in scores.items():
            if name in ("samples", *POSITION):
                raise RequestError(f"task: a line of metrics has its own {name}. Give that score another name.")
            if not torch.is_tensor(values) or values.shape != (count,):
                raise RequestError(f"task: `scores` must give {name} as a tensor with one value for each sample.")
            self._sums[name] += values.double().sum().item()  # type: ignore[assignment]
        self._sums["samples"] += count
        if hasattr(self._task, "draw") and (chosen := self._prediction_writer.among(batch)):
            pictures = self._task.draw(model, given)
            for index, row in chosen.items():
                pixels = (pictures[row].float().clamp(0, 1) * 255).round().byte().expand(3, -1, -1)
                self._prediction_writer.show(index, "", pixels.permute(1, 2, 0).cpu().numpy())

    def result(self, backend: Backend) -> dict[str, float]:
        sums = Counter[str]()
        for own in backend.gather(self._sums):
            sums.update(own)
        samples = sums.pop("samples")
        return {name: sums[name] / samples for name in ("loss", *sums)} | {"samples": samples}
