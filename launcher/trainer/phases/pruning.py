"""The pruning phase: a pruner chooses channels while the model trains, and then the "trim" removes them."""

from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from launcher.compress.centripetal import CentripetalPruner
from launcher.compress.channel_tracer import trace_channels
from launcher.compress.channels import Channels
from launcher.compress.oracle import OraclePruner
from launcher.compress.pruner import MagnitudePruner, Pruner, PruningContext
from launcher.compress.trim import kept_mask, targets_from_mask, trim_state_dict
from launcher.data.sampler import TrainSampler
from launcher.errors import RequestError, UnrecoverableError
from launcher.models.pruned_widths import Widths, merge_widths, widths_to_fit
from launcher.runtime.checkpoint.format import Checkpoint
from launcher.runtime.checkpoint.saver import PRUNING, TRAINING, Saver
from launcher.runtime.distributed.backend import run_on_rank_zero
from launcher.runtime.precision import FullWeights
from launcher.runtime.stop_request import StopRequest
from launcher.trainer.optimizer_setup import lr_multipliers
from launcher.trainer.phases.compression import CompressionPhase, announce_skipped_layers
from launcher.trainer.rank_context import RankContext

PRUNERS: dict[str | None, type[Pruner]] = {
    "csgd": CentripetalPruner,
    "aofp": OraclePruner,
    "magnitude": MagnitudePruner,
}
SAMPLE_BATCH_SIZE = 8  # Sample inputs are loaded this many at a time. The trim is checked on the first such batch.
MAX_SAMPLES, MAX_SAMPLE_PIXELS = 256, 2**24  # The most data on which a pruner compares the outputs of filters.


class Pruning(CompressionPhase):
    """Trains with the job's pruner as a hook until it has chosen, then hands the trimmed model over to fine-tuning."""

    name = PRUNING

    def __init__(
        self, rank: RankContext, sampler: TrainSampler, restored: Checkpoint | None, stop: StopRequest
    ) -> None:
        self._rank, self._sampler, job = rank, sampler, rank.job
        with rank.reporter.busy():
            self._channels = run_on_rank_zero(rank.backend, lambda: self._find_channels(check=restored is None))
            context = PruningContext(
                job,
                self._channels,
                rank.model,
                rank.precision.parameters,
                lr_multipliers(rank),
                rank.backend,
                sampler.steps_per_epoch,
                job.optimizer.peak_rate(sampler.batch_size),
                self._run_model_on_samples,
            )
            self._pruner = PRUNERS[job.compress.method](context)
            if restored is None and (notice := self._pruner.start()):
                rank.reporter.notice(notice)
        # Scoring the original takes a whole validation, so it comes after the checks that may refuse the job.
        super().__init__(rank, restored, stop)
        self.hooks["pruner"] = self._pruner
        self.can_compile = job.compress.method != "aofp"  # AOFP adds side paths to the forward pass.

    def is_over(self, steps_done: int) -> bool:
        return self._pruner.is_over(steps_done)

    def hand_over(self, saver: Saver) -> Checkpoint:
        """Return a checkpoint of the trimmed model. If the pruner objects to the trim, save untrimmed and fail."""
        rank, reporter = self._rank, self._rank.reporter
        with reporter.busy():
            state, widths, change = run_on_rank_zero(rank.backend, self._trim_and_compare)
        if (reason_not_to_trim := self._pruner.reason_not_to_trim(change)) and not rank.job.compress.force:
            saver.save(reporter.step)
            run_on_rank_zero(rank.backend, saver.finish)  # All ranks wait, since the first to exit would end rank 0.
            raise UnrecoverableError(reason_not_to_trim)
        left = self._channels.flops_left([int(kept_mask(targets).sum()) for targets in self._pruner.merge_targets()])
        reporter.notice(f"Trimmed to {left:.1%} of the FLOPs. That changed an output by at most {change:.2g}.")
        position, parts = {"step": reporter.step, "owes_validation": True}, {"model": state, "best": {"score": None}}
        return Checkpoint(TRAINING, position, self.architecture | {"widths": widths}, parts)

    def finish(self) -> bool:
        """Warn that the run has ended while still pruning, so that there is no smaller model to compare."""
        self._rank.reporter.notice("train.max_steps ended the run before the trim. Resume with a higher value.")
        return True

    def _find_channels(self, check: bool) -> Channels:
        """Return the model's prunable channels. With `check`, also refuse a job whose pruning would fail later."""
        builder, example = self._rank.model_builder, self._rank.task.example_input()
        channels = trace_channels(model := builder.float_model(), example)
        channels = channels if self._rank.job.compress.residuals else channels.without_residuals()
        if not check:
            return channels
        self._first_sample_batch()  # This raises if the task does not call its model with one tensor.
        announce_skipped_layers(self._rank, "Left whole", channels.left_whole)
        channels.check_flops_target(self._rank.job.compress)
        # A model's own code may rely on a number of channels, so the model is run with a few channels removed.
        merge_targets = [targets_from_mask(torch.arange(g.size) % (g.size // g.blocks) > 0) for g in channels.groups]
        try:
            replace(builder, widths=self._trim(model.state_dict(), channels, merge_targets)[1]).float_model()(example)
        except (RuntimeError, AssertionError, ValueError) as error:
            problem = f"with fewer channels, the model fails: {error}"
            raise RequestError(f"compress: {problem}. Make its code work with any number of channels.") from None
        return channels

    def _trim(
        self, state: Mapping[str, Any], channels: Channels, merge_targets: list[torch.Tensor]
    ) -> tuple[dict[str, Any], Widths]:
        """Return the state dict without the channels that `merge_targets` removes, and the layer widths that fit it."""
        new_state, builder = trim_state_dict(state, channels.groups, merge_targets), self._rank.model_builder
        return new_state, merge_widths(builder.widths, widths_to_fit(builder.float_model(), new_state))

    @torch.no_grad()
    def _trim_and_compare(self) -> tuple[dict[str, Any], Widths, float]:
        """Return the trimmed state dict, its layer widths, and the largest change that trimming makes to an output."""
        rank, inputs = self._rank, self._first_sample_batch()
        state = FullWeights(rank.model, rank.precision).state_dict()
        state = {name: v.detach().cpu().contiguous() if torch.is_tensor(v) else v for name, v in state.items()}
        new_state, widths = self._trim(state, self._channels, self._pruner.merge_targets())
        models = (
            rank.model_builder.float_model(state),
            replace(rank.model_builder, widths=widths).float_model(new_state),
        )
        outputs = zip(*(tree_leaves(model(inputs)) for model in models), strict=True)
        return new_state, widths, torch.stack([(old - new).abs().max() for old, new in outputs]).max().item()

    @torch.no_grad()
    def _run_model_on_samples(self) -> None:
        """Run the model in eval mode on some training samples, so that a pruner's forward hooks see real outputs."""
        rank, pixels = self._rank, 0
        rank.model.eval()
        with rank.precision.autocast(), closing(self._sample_batches()) as batches:
            for inputs in islice(batches, MAX_SAMPLES // SAMPLE_BATCH_SIZE):
                rank.model(inputs)
                if (pixels := pixels + inputs[:, 0].numel()) >= MAX_SAMPLE_PIXELS:
                    break
        rank.model.train()

    def _sample_batches(self) -> Generator[torch.Tensor, None, None]:
        """Yield small batches of what the task's loss gives the model. They do not depend on the number of ranks."""

        class ModelCalled(Exception):
            """Carries the model's arguments out of the task's loss, before the forward pass runs."""

        def intercept(model: nn.Module, arguments: tuple[Any, ...]) -> None:
            raise ModelCalled(*arguments)

        rank, size = self._rank, min(SAMPLE_BATCH_SIZE, self._sampler.samples)
        sampler = replace(self._sampler, batch_size=size, micro_batch_size=None, rank=0, ranks=1, repeats=1)
        with closing(rank.training_batches(sampler, range(MAX_SAMPLES))) as batches:
            for batch in batches:
                arguments: tuple[Any, ...] = ()
                try:
                    with rank.model.register_forward_pre_hook(intercept):
                        rank.task.loss(rank.model, batch)
                except ModelCalled as call:
                    arguments = call.args
                if len(arguments) != 1 or not torch.is_tensor(arguments[0]):
                    raise RequestError("compress: the task's loss must call its model with one tensor. Change it.")
                yield arguments[0]

    def _first_sample_batch(self) -> torch.Tensor:
        with closing(self._sample_batches()) as batches:
            return next(batches).cpu().clone(memory_format=torch.contiguous_format)
