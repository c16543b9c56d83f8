"""Assembles a rank for training: optimizer, restore, backend, compile; then runs the loop."""

import gc
from contextlib import closing
from typing import Any

from launcher.data.sampler import TrainSampler
from launcher.errors import RequestError
from launcher.runs import files
from launcher.runs.directory import Attempt
from launcher.runtime import loop
from launcher.runtime.backend import Backend, from_first
from launcher.runtime.checkpoint import Checkpoint, Stateful
from launcher.runtime.compiling import compiled
from launcher.runtime.hooks import Hook, Reseed
from launcher.runtime.journal import Journal
from launcher.runtime.learner import Learner
from launcher.runtime.optimizers import OptimizerState, build_optimizer
from launcher.runtime.precision import FullWeights
from launcher.runtime.saver import Saver, newest_whole
from launcher.runtime.schedules import LearningRate
from launcher.runtime.stopping import StopRequest
from launcher.spec.conflicts import too_few_samples
from launcher.spec.job import Job
from launcher.trainer.assembly import Assembly, assemble
from launcher.trainer.initial import initial_weights


def train(job: Job, attempt: Attempt, backend: Backend, journal: Journal, stop: StopRequest) -> bool:
    """Returns whether the run is finished."""
    world = backend.world
    restored = from_first(backend, lambda: newest_whole(attempt, job.checkpoint, journal))
    rank = _assemble(job, restored, backend, journal)
    sampler = _sampler(rank, journal)
    steps_per_epoch = sampler.steps_per_epoch

    optimizer = build_optimizer(rank.precision.parameters, job.optimizer)
    hooks: dict[str, Hook] = {
        "random": Reseed(job.train.seed, world.rank, rank.device),
        "schedule": LearningRate(optimizer, job.schedule, steps_per_epoch, job.train.epochs),
        "data": rank.feed,
    }
    parts: dict[str, Stateful] = {
        "model": FullWeights(rank.model, rank.precision),
        "optimizer": OptimizerState(optimizer, rank.precision.parameters),
        "precision": rank.precision,
        **hooks,
    }
    architecture = {"task": job.task, "model": job.model.name, "args": job.model.args, "facts": rank.facts}
    writer = attempt if world.is_first else None
    saver = Saver(parts, architecture, rank.task.score, steps_per_epoch, job.checkpoint, writer, journal)
    if restored:
        saver.restore(restored)

    model = backend.wrap(rank.model, compress=job.train.gradient_compression == "fp16")
    if job.train.compile is True:
        model = compiled(model, journal)
    sizes = [part.stop - part.start for part in sampler.micro_batches()]
    shares = [size / sampler.batch_size for size in sizes]
    learner = Learner(model, rank.task.loss, shares, optimizer, rank.precision, backend, list(hooks.values()))

    start = restored.position["step"] if restored else 0
    end = min(job.train.epochs * steps_per_epoch, job.train.max_steps or 2**63)
    owed = restored is not None and restored.position.get("owes_validation", False)
    course = loop.Course(start, end, steps_per_epoch, sampler.batch_size, job.train.log_every, owed)
    if world.is_first:
        _announce(rank, course, sizes, restored, attempt, journal)
    del restored
    gc.freeze()
    gc.enable()
    journal.begin(start, max(start, end), owed)
    with closing(rank.feed.batches(rank.datasets["train"], sampler.orders(range(start, end)))) as batches:
        try:
            return loop.train(learner, batches, rank.validate, course, journal, saver, stop)
        finally:
            saver.finish()  # also after a failure: what was being written is work done


def _assemble(job: Job, restored: Checkpoint | None, backend: Backend, journal: Journal) -> Assembly:
    if restored:
        job = job.changed(model={"weights": None})
    known = restored.architecture["facts"] if restored else None
    rank = assemble(job, backend, journal, ("train", "val"), known, initial_weights(job, backend))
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
    size = rank.job.data.image_size
    return TrainSampler(samples, batch_size, options.micro_batch_size, size, options.seed, world.rank, world.size)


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
