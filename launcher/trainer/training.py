"""Assembles a rank for training: optimizer, restore, backend, compile; then runs the loop."""

import gc
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from launcher.data.sampler import TrainSampler
from launcher.errors import RequestError
from launcher.models.dropping import DropBlock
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
from launcher.runtime.saver import PRUNING, TRAINING, Saver, newest_whole
from launcher.runtime.schedules import LearningRate
from launcher.runtime.stopping import StopRequest
from launcher.runtime.stopwatch import Stopwatch
from launcher.runtime.time_report import TimeReport
from launcher.spec.job import Job
from launcher.trainer.assembly import Assembly, assemble
from launcher.trainer.initial import initial_weights
from launcher.trainer.optimizing import gradient_hooks, optimizer_for
from launcher.trainer.sampling import announce, sampler_for


def train(job: Job, attempt: Attempt, backend: Backend, journal: Journal, stop: StopRequest) -> bool:
    """Returns whether the run is finished."""
    # In a list, so that the phase can let go of it once it is restored.
    pending = [from_first(backend, lambda: newest_whole(attempt, job.checkpoint, journal))]
    watches: list[Stopwatch] = []
    while (finished := _phase(job, pending, watches, attempt, backend, journal, stop)) and pending:
        gc.unfreeze()
        gc.collect()
    return finished


def _phase(
    job: Job,
    pending: list[Checkpoint | None],
    watches: list[Stopwatch],
    attempt: Attempt,
    backend: Backend,
    journal: Journal,
    stop: StopRequest,
) -> bool:
    """One call of the loop. Pruning leaves the trimmed model `pending`, and the next starts from that as if resumed."""
    restored, world = pending.pop(), backend.world
    rank = _assemble(job, restored, backend, journal, stop)
    gc.freeze()
    gc.enable()
    sampler = sampler_for(rank)
    steps_per_epoch, architecture = sampler.steps_per_epoch, _architecture(rank)
    phase = restored.phase if restored else PRUNING if job.compress.prunes else TRAINING
    pruning, hooks = None, dict[str, Hook]()
    if job.compress.method:
        from launcher.trainer import compressing

        pruning = compressing.Pruning(rank, sampler, restored is None) if phase == PRUNING else None
        before = restored.architecture["before"] if restored else compressing.starting_point(rank, stop)
        if before is None:
            return False
        architecture["before"] = before
        hooks = {"pruner": pruning.pruner} if pruning else compressing.quantizing_hooks(rank, restored)

    optimizer, weights = optimizer_for(rank, sampler.batch_size), FullWeights(rank.model, rank.precision)
    average = Average(weights, job.train.ema, job.train.ema_every) if job.train.ema else None
    hooks = _hooks(rank, optimizer, steps_per_epoch, restored) | hooks | ({averaging.PART: average} if average else {})
    parts: dict[str, Stateful] = {
        "model": weights,
        "optimizer": OptimizerState(optimizer, rank.precision.parameters),
        "precision": rank.precision,
        **hooks,
    }
    writer = attempt if world.is_first else None
    saver = Saver(parts, phase, architecture, rank.task.score, steps_per_epoch, job.checkpoint, writer, journal)
    if restored:
        saver.restore(restored)

    start = restored.position["step"] if restored else 0
    end = min(job.train.epochs * steps_per_epoch, job.train.max_steps or 2**63)
    owed = restored is not None and restored.position.get("owes_validation", False)
    course = loop.Course(
        start, end, steps_per_epoch, sampler.batch_size, job.train.log_every, owed, job.train.validate_every
    )
    if pruning:
        course = replace(course, hands_over=pruning.pruner.is_over)
    if not watches:  # the attempt's first phase
        watches.append(Stopwatch(rank.device))
        if world.is_first:
            announce(rank, course, sampler.micro_batch_sizes(), restored, attempt)
    learner = _learner(rank, sampler, optimizer, list(hooks.values()), watches[0], course, attempt, phase)
    times = TimeReport(learner.watch, rank.feed.remedy, rank.device, backend, journal)
    del restored
    gc.freeze()
    journal.begin(start, max(start, end), owed)
    fed = rank.feed.batches(rank.datasets["train"], sampler.orders(range(start, end)), sampler.room)
    with closing(fed) as batches:
        try:
            validate = partial(_validate, rank, average)
            finished = course.hands_over(start) or loop.train(
                learner, batches, validate, course, journal, saver, stop, times
            )
            if finished and pruning and course.hands_over(journal.step):
                pending.append(pruning.trim(architecture, saver))
        finally:
            saver.finish()  # also after a failure: what was being written is work done
    learner.watch.lap("checkpoint")
    if finished and pruning and not pending:
        journal.notice("train.max_steps ended the run before the trim. Resume with more.")
    elif finished and job.compress.method and not pruning:
        from launcher.trainer.comparing import compare

        finished = compare(rank, stop)
        learner.watch.lap("validation")
    if not pending:
        times.conclude()
    return finished


def _architecture(rank: Assembly) -> dict[str, Any]:
    options = rank.job.model
    built = {"task": rank.job.task, "model": options.name, "args": options.args, "facts": rank.facts}
    return built | {"inplace_abn": options.inplace_abn, "widths": rank.blueprint.widths}


def _hooks(
    rank: Assembly, optimizer: torch.optim.Optimizer, steps_per_epoch: int, restored: Checkpoint | None
) -> dict[str, Hook]:
    job = rank.job
    rates = [module.rate for module in rank.model.modules() if isinstance(module, DropBlock)]
    return {
        "random": Reseed(job.train.seed, rank.backend.world.rank, rank.device),
        "schedule": LearningRate(optimizer, job.schedule, steps_per_epoch, job.train.epochs),
        "data": rank.feed,
        **({"drop_block": Ramp(rates, job.model.drop_block, job.train.epochs * steps_per_epoch)} if rates else {}),
        **rank.task.hooks(steps_per_epoch),
        **gradient_hooks(rank, restored.parts if restored else {}),
    }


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
    watch: Stopwatch,
    course: loop.Course,
    attempt: Attempt,
    phase: str,
) -> Learner:
    job, backend, journal, world = rank.job, rank.backend, rank.journal, rank.backend.world
    shares = [size / sampler.batch_size for size in sampler.micro_batch_sizes()]
    watch.lap_after_gradients(rank.model.parameters())

    # By the whole run's length, so that a resumed run computes as an unbroken one does.
    has_side_paths = job.compress.method == "aofp" and phase == PRUNING
    facts = (
        False if has_side_paths else job.train.compile,
        rank.device,
        course.end,
        not job.own_modules,
        len(shares) > 1,
    )
    mode, notice = from_first(backend, lambda: choose_mode(*facts))
    if notice or mode != "eager":
        journal.notice(notice or "The model is compiled before its first step, which can take minutes.")
    model = rank.model if mode == "eager" else Traceable(rank.model)
    model = backend.wrap(model, compress=job.train.gradient_compression == "fp16")
    model = compiled(model, mode, attempt.run.cache / f"node-{world.rank // world.local_size}", journal)
    if mode == "cuda-graphs":
        hooks.append(NewGraphStep())
    if job.train.profile and world.is_first:
        hooks.append(Profile(attempt.trace, range(course.start, course.end), journal))
    return Learner(model, rank.task.loss, shares, optimizer, rank.precision, backend, hooks, watch)


def _assemble(job: Job, restored: Checkpoint | None, backend: Backend, journal: Journal, stop: StopRequest) -> Assembly:
    if restored:
        job = job.changed(model={"weights": None})
    known = restored.architecture["facts"] if restored else None
    widths = restored.architecture.get("widths") if restored else None
    rank = assemble(
        job, backend, journal, stop, ("train", "val"), known, initial_weights(job, backend, journal.notice), widths
    )
    if known and known != rank.facts:
        changed = ", ".join(name for name in known if known[name] != rank.facts.get(name))
        raise RequestError(
            f"The data's {changed} are not those of the checkpoint. Put them back, or submit a new run with "
            "model.weights=RUN."
        )
    return rank
