"""The parts that training and evaluation share, put together in order: data, model, weights, rewrites, precision."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from launcher.data.loader import Dataset
from launcher.data.sampler import TrainSampler, evenly_spaced, validation_requests
from launcher.errors import RequestError
from launcher.models.pruned_widths import Widths, narrow
from launcher.models.weight_files import read_tensors, read_widths
from launcher.models.weights import load_weights
from launcher.runs.checkpoints import locate_weights
from launcher.runtime.checkpoint.format import Checkpoint, read_checkpoint
from launcher.runtime.checkpoint.saver import PRUNING
from launcher.runtime.distributed.backend import Backend, run_on_rank_zero
from launcher.runtime.hooks import moving_average
from launcher.runtime.learner import Batch
from launcher.runtime.precision import Precision, choose_precision
from launcher.runtime.reporter import Reporter
from launcher.runtime.sinks.log import print_with_time
from launcher.runtime.stop_request import StopRequest
from launcher.spec.job import Job
from launcher.spec.options.training import PRETRAINED, Model, read_secret
from launcher.tasks.prediction_writer import PredictionWriter
from launcher.tasks.task import DataFacts, Task, task_named
from launcher.trainer import rewrites
from launcher.trainer.data_scan import DataScan
from launcher.trainer.feed import BatchFeed
from launcher.trainer.model_builder import ModelBuilder


@dataclass(frozen=True)
class StoredWeights:
    tensors: dict[str, Any]
    facts: DataFacts | None = None
    position: dict[str, Any] = field(default_factory=dict)
    inplace_abn: bool | None = None  # a file does not say
    widths: Widths = field(default_factory=dict)


def read_initial_weights(job: Job, backend: Backend, notice: Callable[[str], None]) -> StoredWeights | None:
    """On rank 0, the weights that are in a file or a run. The others get them when the model is broadcast."""
    found: list[StoredWeights] = []
    if job.model.weights not in (None, PRETRAINED):
        run_on_rank_zero(backend, lambda: found.append(_read(job.model, read_secret(job.checkpoint), notice)))
    return found[0] if found else None


def _read(options: Model, secret: bytes | None, notice: Callable[[str], None]) -> StoredWeights:
    path = locate_weights(Path(str(options.weights)))
    if not path.is_dir():
        return StoredWeights(read_tensors(path, options.strip_prefix), widths=read_widths(path))
    checkpoint = read_checkpoint(path, secret, only=["model", moving_average.PART])
    if checkpoint.phase == PRUNING:
        notice(f"{path} is from before its run's trim, so the model is no smaller yet.")
    built, tensors = checkpoint.architecture, moving_average.scored_weights(checkpoint.parts)
    return StoredWeights(
        tensors, built["facts"], checkpoint.position, built.get("inplace_abn", False), built.get("widths", {})
    )


MAX_VAL_BATCH = 256


@dataclass(frozen=True)
class RankContext:
    job: Job
    backend: Backend
    reporter: Reporter
    device: torch.device
    task: Task
    facts: DataFacts
    datasets: dict[str, Dataset]
    feed: BatchFeed
    model: nn.Module
    precision: Precision
    model_builder: ModelBuilder

    def training_batches(self, sampler: TrainSampler, steps: range) -> Generator[Batch, None, None]:
        """Yield this rank's micro-batches for `steps`. Close the generator to end its loader workers."""
        return self.feed.batches(self.datasets["train"], sampler.batch_requests(steps), sampler.room)

    def validate(self, stop: StopRequest) -> dict[str, float] | None:
        """The scores, or None if the ranks agreed to stop first."""
        world, data, train = self.backend.world, self.job.data, self.job.train
        # No larger than a training pass, which is known to fit in memory.
        batch = min(-(-train.batch_size // world.size), train.micro_batch_size or MAX_VAL_BATCH, MAX_VAL_BATCH)
        dataset = self.datasets["val"]
        batch, views = min(max(1, batch // dataset.views), dataset.most or batch), dataset.views
        batch_requests = validation_requests(
            len(dataset), data.max_val_samples, batch, data.image_size, world.rank, world.size, views
        )
        self.backend.broadcast(self.model.buffers())  # rank 0's are the ones that a checkpoint holds
        evaluator = self.task.evaluator(dataset, self._prediction_writer())
        self.model.eval()
        fed = self.feed.batches(dataset, batch_requests, batch * views * data.image_size**2 * 3)
        with torch.no_grad(), self.precision.autocast(), closing(fed) as batches:
            # Ranks can differ by a batch, so they go on until none has one.
            while True:
                tensors = next(batches, None)
                stopping, more = self.backend.any([stop.is_set(), tensors is not None])
                self.reporter.beat()
                if stopping or not more:
                    break
                if tensors is not None:
                    evaluator.update(self.model, tensors)
        self.model.train()
        if more:
            return None
        unreadable = self.feed.count_unreadable()
        with self.reporter.busy():
            return evaluator.result(self.backend) | ({"unreadable": unreadable} if unreadable else {})

    def _prediction_writer(self) -> PredictionWriter:
        count, scored = self.job.train.draw, evenly_spaced(len(self.datasets["val"]), self.job.data.max_val_samples)
        chosen = scored if count == "all" else scored[evenly_spaced(len(scored), count)][:count]
        return PredictionWriter(self.reporter.run.predictions, set(chosen.tolist()), whole=count == "all")


def build_rank_context(
    job: Job,
    backend: Backend,
    reporter: Reporter,
    found: DataScan,
    stored: StoredWeights | None,
    restored: Checkpoint | None = None,
) -> RankContext:
    """`stored` matters on rank 0 only. Without it, `model.weights` is `pretrained` or nothing.

    If the caller will load the checkpoint `restored`, the model gets its widths, and no initial weights are loaded.
    """
    world, device, facts = backend.world, found.device, found.facts
    with reporter.busy():
        task = task_named(job.task)(job, facts, device)
    with reporter.busy():
        datasets = {split: task.dataset(split, source) for split, source in found.sources.items()}

    torch.manual_seed(job.train.seed)
    is_training = "train" in datasets
    widths = restored.architecture.get("widths", {}) if restored else {}
    widths, rounded = backend.share(
        (stored.widths, rewrites.quantized_layers(stored.tensors)) if stored else (widths, [])
    )
    rounded = [] if is_training else rounded  # a new run starts from the float weights
    narrow(model := task.model(), widths)
    model = rewrites.initialised(model, job.model)
    rewrites.add_fake_quantization(model, rounded)

    def load_initial_weights() -> None:
        if restored or (stored is None and job.model.weights != PRETRAINED):
            return
        tensors = stored.tensors if stored else task.pretrained_weights(model)
        tensors = tensors if rounded else rewrites.without_int8_ranges(tensors)
        if other := load_weights(model, tensors, job.model, task.outputs, reporter.notice, task.heads):
            sizes = f"{other} outputs, but the data has {len(facts['classes'])} classes"
            if not is_training:
                raise RequestError(f"The weights have {sizes}. Give data.classes a file of the model's classes.")
            reporter.notice(f"The weights have {sizes}, so the head starts afresh.")
        known_to_differ = stored.inplace_abn == (not job.model.inplace_abn) if stored else job.model.inplace_abn
        if known_to_differ:
            reporter.notice(
                "These weights were trained with another model.inplace_abn, so they compute something else."
            )

    run_on_rank_zero(backend, load_initial_weights)
    model = (
        rewrites.for_training(model, job, task.outputs, backend)
        if is_training
        else rewrites.for_inference(model, job.model)
    )
    model.to(device)
    backend.broadcast([*model.parameters(), *model.buffers()])
    if job.train.channels_last:
        _to_channels_last(model)

    asked = "fp32" if rounded or job.compress.method == "qat" else job.train.precision
    chosen = choose_precision(asked, device, backend, reporter.notice)
    precision = Precision(chosen, model, device, job.train.loss_scale)
    feed = BatchFeed(job.data, job.task_spec.reads_packs, device, backend, reporter)
    print_with_time(f"rank {world.rank} of {world.size} on {device}, with {feed.workers} loader workers")
    model_builder = ModelBuilder(task, job.model, widths, job.train.channels_last)
    return RankContext(
        job, backend, reporter, device, task, facts, datasets, feed, model.train(), precision, model_builder
    )


def _to_channels_last(model: nn.Module) -> None:
    # Module.to would refuse a model that has both 2D and 3D convolutions.
    for weight in model.parameters():
        if layout := {4: torch.channels_last, 5: torch.channels_last_3d}.get(weight.dim()):
            weight.data = weight.data.to(memory_format=layout)
