"""The sampler that a job asks for, and what the user is told of the steps ahead."""

from typing import Any

from launcher.data.sampler import TrainSampler, growing_sizes
from launcher.errors import RequestError
from launcher.runs import files
from launcher.runs.directory import Attempt
from launcher.runtime import loop
from launcher.runtime.checkpoint.format import Checkpoint
from launcher.spec.conflicts import too_few_samples
from launcher.spec.options.training import STRIDE
from launcher.trainer.rank_context import RankContext


def sampler_for(rank: RankContext) -> TrainSampler:
    reporter = rank.reporter
    options, world, samples = rank.job.train, rank.backend.world, len(rank.datasets["train"])
    batch_size = min(options.batch_size, samples)
    if batch_size < options.batch_size:
        reporter.notice(f"train.batch_size is {options.batch_size}, but a batch is all {samples} training samples.")
    if batch_size < world.size:
        raise RequestError(f"train.batch_size {too_few_samples(batch_size, world.size)}")
    data = rank.job.data
    sizes = growing_sizes(
        data.grow_from or data.full_train_size, data.full_train_size, data.grow_between, options.epochs
    )
    if data.grow_from:
        stages = (f"{size} from epoch {sizes.index(size)}" for size in sorted(set(sizes)))
        reporter.notice(f"The training images' side is {', '.join(stages)}.")
    if data.train_sizes:
        sizes = [*range(data.train_sizes[0], data.train_sizes[1], STRIDE), data.train_sizes[1]]
    in_step = rank.job.model.sync_batch_norm
    if in_step and options.micro_batch_size == 1 and batch_size % world.size:
        raise RequestError("model.sync_batch_norm needs as many passes on each rank. Raise train.micro_batch_size.")
    places, every = (options.seed, world.rank, world.size), data.resize_every if data.train_sizes else None
    return TrainSampler(
        samples, batch_size, options.micro_batch_size, sizes, *places, rank.job.augment.repeats, in_step, every
    )


def announce(
    rank: RankContext, step_plan: loop.StepPlan, sizes: list[int], restored: Checkpoint | None, attempt: Attempt
) -> None:
    ranks, device, reporter = rank.backend.world.size, rank.device.type, rank.reporter
    earlier: dict[str, Any] = {}
    for event in files.read_records(attempt.run.events):
        earlier = event if event["event"] == "training" else earlier
    reporter.event("training", step=step_plan.start, device=device, precision=rank.precision.name, micro_batch=sizes[0])
    reporter.notice(
        f"Training {rank.job.model.name} on {ranks} {'GPU' if device == 'cuda' else 'CPU'} rank{'s' * (ranks > 1)} "
        f"in {rank.precision.name}: {len(rank.datasets['train'])} samples, {step_plan.end} steps, batch "
        f"{step_plan.batch_size}, micro-batch {sizes[0]}{f' x {len(sizes)}' if sizes[1:] else ''}."
    )
    if restored is None:
        return
    owes_table = rank.job.compress.method and not attempt.run.compression.exists()
    if step_plan.start >= step_plan.end and not (step_plan.validation_pending or owes_table):
        reporter.notice(
            f"The run is at step {step_plan.start} already. To go on, raise train.epochs or train.max_steps."
        )
        return
    reporter.notice(f"Continuing from step {step_plan.start}.")
    if earlier.get("micro_batch", sizes[0]) != sizes[0]:
        reporter.notice(f"The micro-batch, which batch norm sees, changes from {earlier['micro_batch']} to {sizes[0]}.")
    if (before := restored.position["steps_per_epoch"]) != step_plan.steps_per_epoch:
        reporter.notice(f"The data has changed: an epoch was {before} steps, and is now {step_plan.steps_per_epoch}.")
