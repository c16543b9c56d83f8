"""Assembles a rank for training: optimizer, restore, backend, compile; then runs the loop."""

import gc
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from launcher.data.sampler import TrainSampler
from launcher.errors import RequestError
from launcher.models.dropout import DropBlock
from launcher.runs.directory import Attempt
from launcher.runtime import loop
from launcher.runtime.checkpoint.format import Checkpoint, Stateful
from launcher.runtime.checkpoint.saver import PRUNING, TRAINING, Saver, latest_valid_checkpoint
from launcher.runtime.compilation import NewGraphStep, Traceable, choose_mode, compiled
from launcher.runtime.distributed.backend import Backend, run_on_rank_zero
from launcher.runtime.hooks import moving_average
from launcher.runtime.hooks.hook import Hook, Ramp, Reseed
from launcher.runtime.hooks.moving_average import MovingAverage
from launcher.runtime.hooks.profiler import Profile
from launcher.runtime.hooks.schedules import LearningRate
from launcher.runtime.learner import Learner
from launcher.runtime.optimizers import OptimizerState
from launcher.runtime.precision import FullWeights
from launcher.runtime.reporter import Reporter
from launcher.runtime.stop_request import StopRequest
from launcher.runtime.stopwatch import Stopwatch
from launcher.runtime.time_report import TimeReport
from launcher.spec.job import Job
from launcher.trainer import compression
from launcher.trainer.comparison import compare
from launcher.trainer.data_scan import DataScan, scan_data
from launcher.trainer.optimizer_setup import gradient_hooks, optimizer_for
from launcher.trainer.rank_context import RankContext, build_rank_context, initial_weights
from launcher.trainer.sampling import announce, sampler_for


def train(job: Job, attempt: Attempt, backend: Backend, reporter: Reporter, stop: StopRequest) -> bool:
    """Returns whether the run is finished."""
    training = _Training(job, attempt, backend, reporter, stop)
    training.start = run_on_rank_zero(backend, lambda: latest_valid_checkpoint(attempt, job.checkpoint, reporter))
    while (finished := training.run_phase()) and training.start:
        gc.unfreeze()
        gc.collect()  # the model from before the trim
    return finished


@dataclass
class _Training:
    """A phase is one call of the loop. Pruning ends with a trimmed model, from which the next starts as if resumed."""

    job: Job
    attempt: Attempt
    backend: Backend
    reporter: Reporter
    stop: StopRequest
    start: Checkpoint | None = None  # of the next phase
    found: DataScan | None = None  # this and the watch serve the whole attempt
    watch: Stopwatch | None = None

    def run_phase(self) -> bool:
        """Returns whether it was finished."""
        job, reporter, restored, self.start = self.job, self.reporter, self.start, None
        rank = self._assemble(restored)
        gc.freeze()
        gc.enable()
        sampler, architecture = sampler_for(rank), _architecture(rank)
        phase = restored.phase if restored else PRUNING if job.compress.prunes else TRAINING
        pruning = compression.Pruning(rank, sampler, restored is None) if phase == PRUNING else None
        if job.compress.method:
            before = restored.architecture["before"] if restored else compression.starting_point(rank, self.stop)
            if before is None:
                return False
            architecture["before"] = before
        compressors = {"pruner": pruning.pruner} if pruning else compression.quantizing_hooks(rank, restored)

        optimizer, weights = optimizer_for(rank, sampler.batch_size), FullWeights(rank.model, rank.precision)
        average = MovingAverage(weights, job.train.ema, job.train.ema_every) if job.train.ema else None
        hooks: dict[str, Hook] = {**_hooks(rank, optimizer, sampler.steps_per_epoch, restored), **compressors}
        hooks |= {moving_average.PART: average} if average else {}
        parts: dict[str, Stateful] = {
            "model": weights,
            "optimizer": OptimizerState(optimizer, rank.precision.parameters),
            "precision": rank.precision,
            **hooks,
        }
        writer = self.attempt if self.backend.world.is_rank_zero else None
        saver = Saver(
            parts, phase, architecture, rank.task.score, sampler.steps_per_epoch, job.checkpoint, writer, reporter
        )
        if restored:
            saver.restore(restored)

        step_plan = _step_plan(job, sampler, restored)
        step_plan = replace(step_plan, ends_phase=pruning.pruner.is_over) if pruning else step_plan
        if self.watch is None and writer:
            announce(rank, step_plan, sampler.micro_batch_sizes(), restored, self.attempt)
        del restored
        learner = self._learner(rank, sampler, optimizer, list(hooks.values()), step_plan, phase)
        times = TimeReport(learner.watch, rank.feed.remedy, rank.device, self.backend, reporter)
        reporter.begin(step_plan.start, max(step_plan.start, step_plan.end), step_plan.validation_pending)
        gc.freeze()
        fed = rank.feed.batches(
            rank.datasets["train"], sampler.batch_requests(range(step_plan.start, step_plan.end)), sampler.room
        )
        with closing(fed) as batches:
            try:
                finished = step_plan.ends_phase(step_plan.start) or loop.train(
                    learner, batches, partial(_validate, rank, average), step_plan, reporter, saver, self.stop, times
                )
                if finished and pruning and step_plan.ends_phase(reporter.step):
                    self.start = pruning.trim(architecture, saver)
                    return True
            finally:
                saver.finish()  # also after a failure: what was being written is work done
        learner.watch.lap("checkpoint")
        if finished and pruning:
            reporter.notice("train.max_steps ended the run before the trim. Resume with more.")
        elif finished and job.compress.method:
            finished = compare(rank, self.stop)
            learner.watch.lap("validation")
        times.conclude()
        return finished

    def _assemble(self, restored: Checkpoint | None) -> RankContext:
        job, known = self.job, restored.architecture.get("facts") if restored else None
        stored = None if restored else initial_weights(job, self.backend, self.reporter.notice)
        self.found = self.found or scan_data(job, self.backend, self.reporter, self.stop, ("train", "val"), known)
        if known and known != self.found.facts:
            changed = ", ".join(name for name in known if known[name] != self.found.facts.get(name))
            raise RequestError(
                f"The data's {changed} are not those of the checkpoint. Put them back, or submit a new run with "
                "model.weights=RUN."
            )
        return build_rank_context(job, self.backend, self.reporter, self.found, stored, restored)

    def _learner(
        self,
        rank: RankContext,
        sampler: TrainSampler,
        optimizer: torch.optim.Optimizer,
        hooks: list[Hook],
        step_plan: loop.StepPlan,
        phase: str,
    ) -> Learner:
        job, backend, reporter, world = self.job, self.backend, self.reporter, self.backend.world
        shares = [size / sampler.batch_size for size in sampler.micro_batch_sizes()]
        self.watch = self.watch or Stopwatch(rank.device)
        self.watch.lap_after_gradients(rank.model.parameters())

        has_side_paths = job.compress.method == "aofp" and phase == PRUNING
        asked = False if has_side_paths else job.train.compile
        # By the whole run's length, so that a resumed run computes as an unbroken one does.
        facts = (asked, rank.device, step_plan.end, not job.own_modules, len(shares) > 1)
        mode, notice = run_on_rank_zero(backend, lambda: choose_mode(*facts))
        if notice or mode != "eager":
            reporter.notice(notice or "The model is compiled before its first step, which can take minutes.")
        model = rank.model if mode == "eager" else Traceable(rank.model)
        model = backend.wrap(model, compress=job.train.gradient_compression == "fp16")
        model = compiled(model, mode, self.attempt.run.cache / f"node-{world.rank // world.local_size}", reporter)
        if mode == "cuda-graphs":
            hooks.append(NewGraphStep())
        if job.train.profile and world.is_rank_zero:
            hooks.append(Profile(self.attempt.trace, range(step_plan.start, step_plan.end), reporter))
        return Learner(model, rank.task.loss, shares, optimizer, rank.precision, backend, hooks, self.watch)


def _step_plan(job: Job, sampler: TrainSampler, restored: Checkpoint | None) -> loop.StepPlan:
    options, position = job.train, restored.position if restored else {}
    return loop.StepPlan(
        start=position.get("step", 0),
        end=min(options.epochs * sampler.steps_per_epoch, options.max_steps or 2**63),
        steps_per_epoch=sampler.steps_per_epoch,
        batch_size=sampler.batch_size,
        log_every=options.log_every,
        validation_pending=position.get("owes_validation", False),
        validate_every=options.validate_every,
    )


def _architecture(rank: RankContext) -> dict[str, Any]:
    options = rank.job.model
    built = {"task": rank.job.task, "model": options.name, "args": options.args, "facts": rank.facts}
    return built | {"inplace_abn": options.inplace_abn, "widths": rank.model_builder.widths}


def _hooks(
    rank: RankContext, optimizer: torch.optim.Optimizer, steps_per_epoch: int, restored: Checkpoint | None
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


def _validate(rank: RankContext, average: MovingAverage | None, stop: StopRequest) -> dict[str, float] | None:
    if rank.job.train.histograms:
        with rank.reporter.busy():
            rank.reporter.histograms(rank.precision.parameters)
    with average.in_place() if average else nullcontext():
        return rank.validate(stop)
