"""Assembles a rank for training: optimizer, restore, backend, compile; then runs the loop."""

import gc
from contextlib import closing, nullcontext
from functools import partial
from typing import Any

import torch

from launcher.data.sampler import STRIDE, TrainSampler, growing_sizes
from launcher.errors import RequestError
from launcher.models.dropping import DropBlock
from launcher.runs import files
from launcher.runs.directory import Attempt
from launcher.runtime import averaging, loop
from launcher.runtime.averaging import Average
from launcher.runtime.backend import Backend, from_first
from launcher.runtime.checkpoint import Checkpoint, Stateful
from launcher.runtime.compiling import NewGraphStep, Traceable, choose_mode, compiled
from launcher.runtime.hooks import Hook, Ramp, Reseed
from launcher.runtime.journal import Journal
from launcher.runtime.learner import Learner
from launcher.runtime.optimizers import OptimizerState
from launcher.runtime.precision import FullWeights
from launcher.runtime.profiling import Profile
from launcher.runtime.saver import Saver, newest_whole
from launcher.runtime.schedules import LearningRate
from launcher.runtime.stopping import StopRequest
from launcher.runtime.stopwatch import Stopwatch
from launcher.runtime.time_report import TimeReport
from launcher.spec.conflicts import too_few_samples
from launcher.spec.job import Job
from launcher.trainer.assembly import Assembly, assemble
from launcher.trainer.initial import initial_weights
from launcher.trainer.optimizing import gradient_hooks, optimizer_for


def train(job: Job, attempt: Attempt, backend: Backend, journal: Journal, stop: StopRequest) -> bool:
    """Returns whether the run is finished."""
    world = backend.world
    restored = from_first(backend, lambda: newest_whole(attempt, job.checkpoint, journal))
    rank = _assemble(job, restored, backend, journal, stop)
    sampler = _sampler(rank, journal)
    steps_per_epoch = sampler.steps_per_epoch

    optimizer, weights = optimizer_for(rank, sampler.batch_size), FullWeights(rank.model, rank.precision)
    average = Average(weights, job.train.ema, job.train.ema_every) if job.train.ema else None
    rates = [module.rate for module in rank.model.modules() if isinstance(module, DropBlock)]
    hooks: dict[str, Hook] = {
        "random": Reseed(job.train.seed, world.rank, rank.device),
        "schedule": LearningRate(optimizer, job.schedule, steps_per_epoch, job.train.epochs),
        "data": rank.feed,
        **({"drop_block": Ramp(rates, job.model.drop_block, job.train.epochs * steps_per_epoch)} if rates else {}),
        **rank.task.hooks(steps_per_epoch),
        **gradient_hooks(rank, restored.parts if restored else {}),
        **({averaging.PART: average} if average else {}),
    }
    parts: dict[str, Stateful] = {
        "model": weights,
        "optimizer": OptimizerState(optimizer, rank.precision.parameters),
        "precision": rank.precision,
        **hooks,
    }
    architecture = {
        "task": job.task,
        "model": job.model.name,
        "args": job.model.args,
        "facts": rank.facts,
        "inplace_abn": job.model.inplace_abn,
    }
    writer = attempt if world.is_first else None
    saver = Saver(parts, architecture, rank.task.score, steps_per_epoch, job.checkpoint, writer, journal)
    if restored:
        saver.restore(restored)

    start = restored.position["step"] if restored else 0
    end = min(job.train.epochs * steps_per_epoch, job.train.max_steps or 2**63)
    learner = _learner(rank, sampler, optimizer, list(hooks.values()), range(start, end), attempt)
    times = TimeReport(learner.watch, rank.feed.remedy, rank.device, backend, journal)
    owed = restored is not None and restored.position.get("owes_validation", False)
    course = loop.Course(
        start, end, steps_per_epoch, sampler.batch_size, job.train.log_every, owed, job.train.validate_every
    )
    if world.is_first:
        _announce(rank, course, sampler.micro_batch_sizes(), restored, attempt, journal)
    del restored
    gc.freeze()
    gc.enable()
    journal.begin(start, max(start, end), owed)
    fed = rank.feed.batches(rank.datasets["train"], sampler.orders(range(start, end)), sampler.room)
    with closing(fed) as batches:
        try:
            finished = loop.train(
                learner, batches, partial(_validate, rank, average), course, journal, saver, stop, times
            )
        finally:
            saver.finish()  # also after a failure: what was being written is work done
    learner.watch.lap("checkpoint")
    times.conclude()
    return finished


def _validate(rank: Assembly, average: Average | None, stop: StopRequest) -> dict[str, float] | None:
    if rank.job.train.histograms:
        with rank.journal.busy():
            rank.journal.histograms(rank.precision.parameters)
    with average.in_place() if average else nullcontext():
        return rank.validate(stop)


def _learner(
    rank: Assembly,
    sampler: TrainSampler,
    optimizer: torch.optim.Optimizer,
    hooks: list[Hook],
    steps: range,
    attempt: Attempt,
) -> Learner:
    job, backend, journal, world = rank.job, rank.backend, rank.journal, rank.backend.world
    shares = [size / sampler.batch_size for size in sampler.micro_batch_sizes()]
    watch = Stopwatch(rank.device)
    watch.lap_after_gradients(rank.model.parameters())

    # By the whole run's length, so that a resumed run computes as an unbroken one does.
    facts = (job.train.compile, rank.device, steps.stop, not job.own_modules, len(shares) > 1)
    mode, notice = from_first(backend, lambda: choose_mode(*facts))
    if notice or mode != "eager":
        journal.notice(notice or "The model is compiled before its first step, which can take minutes.")
    model = rank.model if mode == "eager" else Traceable(rank.model)
    model = backend.wrap(model, compress=job.train.gradient_compression == "fp16")
    model = compiled(model, mode, attempt.run.cache / f"node-{world.rank // world.local_size}", journal)
    if mode == "cuda-graphs":
        hooks.append(NewGraphStep())
    if job.train.profile and world.is_first:
        hooks.append(Profile(attempt.trace, steps, journal))
    return Learner(model, rank.task.loss, shares, optimizer, rank.precision, backend, hooks, watch)


def _assemble(job: Job, restored: Checkpoint | None, backend: Backend, journal: Journal, stop: StopRequest) -> Assembly:
    if restored:
        job = job.changed(model={"weights": None})
    known = restored.architecture["facts"] if restored else None
    rank = assemble(job, backend, journal, stop, ("train", "val"), known, initial_weights(job, backend))
    if known and known != rank.facts:
        changed = ", ".join(name for name in known if known[name] != rank.facts.get(name))
        raise RequestError(
            f"The data's {changed} are not those of the checkpoint. Put them back, or submit a new run with "
            "model.weights=RUN."
        )
    return rank


def _sampler(rank: Assembly, journal: Journal) -> TrainSampler:
    options, world, samples = rank.job.train, rank.backend.world, len(rank.datasets["train"])
    batch_size = min(options.batch_size, samples)
    if batch_size < options.batch_size:
        journal.notice(f"train.batch_size is {options.batch_size}, but a batch is all {samples} training samples.")
    if batch_size < world.size:
        raise RequestError(f"train.batch_size {too_few_samples(batch_size, world.size)}")
    data = rank.job.data
    sizes = growing_sizes(
        data.grow_from or data.full_train_size, data.full_train_size, data.grow_between, options.epochs
    )
    if data.grow_from:
        stages = (f"{size} from epoch {sizes.index(size)}" for size in sorted(set(sizes)))
        journal.notice(f"The training images' side is {', '.join(stages)}.")
    if data.train_sizes:
        sizes = [*range(data.train_sizes[0], data.train_sizes[1], STRIDE), data.train_sizes[1]]
    in_step = rank.job.model.sync_batch_norm
    if in_step and options.micro_batch_size == 1 and batch_size % world.size:
        raise RequestError("model.sync_batch_norm needs as many passes on each rank. Raise train.micro_batch_size.")
    places, every = (options.seed, world.rank, world.size), data.resize_every if data.train_sizes else None
    return TrainSampler(
        samples, batch_size, options.micro_batch_size, sizes, *places, rank.job.augment.repeats, in_step, every
    )


def _announce(
    rank: Assembly,
    course: loop.Course,
    sizes: list[int],
    restored: Checkpoint | None,
    attempt: Attempt,
    journal: Journal,
) -> None:
    ranks, device = rank.backend.world.size, rank.device.type
    earlier: dict[str, Any] = {}
    for event in files.read_records(attempt.run.events):
        earlier = event if event["event"] == "training" else earlier
    journal.event("training", step=course.start, device=device, precision=rank.precision.name, micro_batch=sizes[0])
    journal.notice(
        f"Training {rank.job.model.name} on {ranks} {'GPU' if device == 'cuda' else 'CPU'} rank{'s' * (ranks > 1)} "
        f"in {rank.precision.name}: {len(rank.datasets['train'])} samples, {course.end} steps, batch "
        f"{course.batch_size}, micro-batch {sizes[0]}{f' x {len(sizes)}' if sizes[1:] else ''}."
    )
    if restored is None:
        return
    if course.start >= course.end and not course.owes_validation:
        journal.notice(f"The run is at step {course.start} already. To go on, raise train.epochs or train.max_steps.")
        return
    journal.notice(f"Continuing from step {course.start}.")
    if earlier.get("micro_batch", sizes[0]) != sizes[0]:
        journal.notice(f"The micro-batch, which batch norm sees, changes from {earlier['micro_batch']} to {sizes[0]}.")
    if (before := restored.position["steps_per_epoch"]) != course.steps_per_epoch:
        journal.notice(f"The data has changed: an epoch was {before} steps, and is now {course.steps_per_epoch}.")
