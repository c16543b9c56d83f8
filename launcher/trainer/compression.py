"""Pruning and quantizing as parts of a run: their hooks, and the trim between two calls of the loop."""

from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from launcher.compress.centripetal import Centripetal
from launcher.compress.channel_tracer import trace_channels
from launcher.compress.channels import Channels
from launcher.compress.oracle import Oracle
from launcher.compress.pruner import Magnitude, Pruner, PruningContext
from launcher.compress.trim import keeping, staying, trimmed
from launcher.data.sampler import TrainSampler
from launcher.errors import RequestError, UnrecoverableError
from launcher.models.pruned_widths import Widths, combined, widths_for
from launcher.runtime.checkpoint.format import Checkpoint
from launcher.runtime.checkpoint.saver import TRAINING, Saver
from launcher.runtime.distributed.backend import run_on_rank_zero
from launcher.runtime.hooks.hook import Hook
from launcher.runtime.precision import FullWeights
from launcher.runtime.stop_request import StopRequest
from launcher.trainer import rewrites
from launcher.trainer.optimizer_setup import multipliers_of
from launcher.trainer.rank_context import RankContext

PRUNERS: dict[str | None, type[Pruner]] = {"csgd": Centripetal, "aofp": Oracle, "magnitude": Magnitude}
NAMED = 6
SAMPLES = 8  # at a time. A trim is tried on so many
EXERCISED, MAX_PIXELS = 256, 2**24  # the most that filters are compared on


class Pruning:
    def __init__(self, rank: RankContext, sampler: TrainSampler, is_fresh: bool) -> None:
        self._rank, self._sampler, job = rank, sampler, rank.job
        with rank.reporter.busy():
            self._channels = run_on_rank_zero(rank.backend, lambda: self._traced(is_fresh))
            rates = sampler.steps_per_epoch, job.optimizer.peak_rate(sampler.batch_size)
            setting = PruningContext(
                job,
                self._channels,
                rank.model,
                rank.precision.parameters,
                multipliers_of(rank),
                rank.backend,
                *rates,
                self._exercise,
            )
            self.pruner = PRUNERS[job.compress.method](setting)
            if is_fresh and (notice := self.pruner.start()):
                rank.reporter.notice(notice)

    def _traced(self, is_fresh: bool) -> Channels:
        model_builder, example = self._rank.model_builder, self._rank.task.example_input()
        channels = trace_channels(model := model_builder.plain(), example)
        channels = channels if self._rank.job.compress.residuals else channels.without_residuals()
        if not is_fresh:
            return channels
        self._first_inputs()
        for notice in _left_out(channels.left_whole, "Left whole"):
            self._rank.reporter.notice(notice)
        channels.check_within_reach(self._rank.job.compress)
        # Now, and not after hours: a model's own code may count on a number of channels.
        merge_targets = [keeping(torch.arange(g.size) % (g.size // g.blocks) > 0) for g in channels.groups]
        try:
            replace(model_builder, widths=self._cut(model.state_dict(), channels, merge_targets)[1]).plain()(example)
        except (RuntimeError, AssertionError, ValueError) as error:
            raise RequestError(f"compress: with fewer channels, the model fails: {error}. Let it take any.") from None
        return channels

    def _cut(
        self, state: Mapping[str, Any], channels: Channels, merge_targets: list[torch.Tensor]
    ) -> tuple[dict[str, Any], Widths]:
        after, model_builder = trimmed(state, channels.groups, merge_targets), self._rank.model_builder
        return after, combined(model_builder.widths, widths_for(model_builder.plain(), after))

    def trim(self, architecture: dict[str, Any], saver: Saver) -> Checkpoint:
        """For fine-tuning to start from. If the pruner objects, the run is saved as it is, and fails."""
        with self._rank.reporter.busy():
            state, widths, change = run_on_rank_zero(self._rank.backend, self._tried)
        if (objection := self.pruner.objection(change)) and not self._rank.job.compress.force:
            saver.save(self._rank.reporter.step)
            run_on_rank_zero(self._rank.backend, saver.finish)  # the first rank to leave would end rank 0
            raise UnrecoverableError(objection)
        left = self._channels.flops_left([int(staying(own).sum()) for own in self.pruner.merge_targets()])
        self._rank.reporter.notice(
            f"Trimmed to {left:.1%} of the FLOPs. That changed an output by at most {change:.2g}."
        )
        position = {"step": self._rank.reporter.step, "owes_validation": True}
        return Checkpoint(
            TRAINING, position, architecture | {"widths": widths}, {"model": state, "best": {"score": None}}
        )

    @torch.no_grad()
    def _tried(self) -> tuple[dict[str, Any], Widths, float]:
        rank, inputs = self._rank, self._first_inputs()
        state = FullWeights(rank.model, rank.precision).state_dict()
        state = {name: v.detach().cpu().contiguous() if torch.is_tensor(v) else v for name, v in state.items()}
        after, widths = self._cut(state, self._channels, self.pruner.merge_targets())
        models = rank.model_builder.plain(state), replace(rank.model_builder, widths=widths).plain(after)
        pairs = zip(*(tree_leaves(model(inputs)) for model in models), strict=True)
        return after, widths, torch.stack([(old - new).abs().max() for old, new in pairs]).max().item()

    @torch.no_grad()
    def _exercise(self) -> None:
        rank, pixels = self._rank, 0
        rank.model.eval()
        with rank.precision.autocast(), closing(self._real_inputs()) as batches:
            for inputs in islice(batches, EXERCISED // SAMPLES):
                rank.model(inputs)
                if (pixels := pixels + inputs[:, 0].numel()) >= MAX_PIXELS:
                    break
        rank.model.train()

    def _real_inputs(self) -> Generator[torch.Tensor, None, None]:
        """What the task gives its model in training, a few samples at a time, whatever the number of ranks."""

        class Given(Exception):
            pass

        def take(model: nn.Module, given: tuple[Any, ...]) -> None:
            raise Given(*given)

        rank, size = self._rank, min(SAMPLES, self._sampler.samples)
        sampler = replace(self._sampler, batch_size=size, micro_batch_size=None, rank=0, ranks=1, repeats=1)
        with closing(
            rank.feed.batches(rank.datasets["train"], sampler.batch_requests(range(EXERCISED)), sampler.room)
        ) as batches:
            for batch in batches:
                given: tuple[Any, ...] = ()
                try:
                    with rank.model.register_forward_pre_hook(take):
                        rank.task.loss(rank.model, batch)
                except Given as caught:
                    given = caught.args
                if len(given) != 1 or not torch.is_tensor(given[0]):
                    raise RequestError("compress: the task's loss must call its model with one tensor. Change it.")
                yield given[0]

    def _first_inputs(self) -> torch.Tensor:
        with closing(self._real_inputs()) as batches:
            return next(batches).cpu().clone(memory_format=torch.contiguous_format)


def starting_point(rank: RankContext, stop: StopRequest) -> dict[str, Any] | None:
    """What the result is compared with, or None if the ranks agreed to stop first."""

    def try_exporting() -> None:
        try:
            rank.model_builder.program(rank.model_builder.plain())
        except RequestError:
            raise
        except Exception as error:
            said = str(error).strip().partition("\n")[0]
            raise RequestError(f"compress: the result could not be exported ({said}). Change the model.") from None

    if rank.job.own_modules:
        with rank.reporter.busy():
            run_on_rank_zero(rank.backend, try_exporting)
    if (scores := rank.validate(stop)) is None:
        return None
    rank.reporter.notice(f"Before {rank.job.compress.method}, {rank.task.score} is {scores[rank.task.score]:.2f}.")
    return {"score": scores[rank.task.score], "widths": rank.model_builder.widths}


def quantizing_hooks(rank: RankContext, restored: Checkpoint | None) -> dict[str, Hook]:
    """It also changes the model."""
    if rank.job.compress.method != "qat":
        return {}
    from launcher.compress.quantization import Calibration, can_round

    def choose() -> list[str]:
        model, example = rank.model_builder.plain(), rank.task.example_input()
        called, layers = trace_channels(model, example).costs, dict(model.named_modules())
        weighted = [name for name, m in layers.items() if getattr(getattr(m, "weight", None), "ndim", 0) > 1]
        chosen = [name for name in weighted if name in called and can_round(layers[name])]
        if not chosen:
            raise RequestError("compress: the model has no plain Conv2d or Linear layer to quantize. Prune it instead.")
        why = "it is no plain Conv2d or Linear, has one weight a filter, or only trains"
        for notice in _left_out({name: why for name in weighted if name not in chosen}, "Left in float"):
            rank.reporter.notice(notice)
        return chosen

    with rank.reporter.busy():
        layers = (
            rewrites.rounded_layers(restored.parts["model"]) if restored else run_on_rank_zero(rank.backend, choose)
        )
    rewrites.with_rounding(rank.model, layers)
    return {"calibration": Calibration(rank.model, rank.backend)}


def _left_out(reasons: Mapping[str, str], how: str) -> Iterator[str]:
    layers = defaultdict(list)
    for layer, why in reasons.items():
        layers[why].append(layer)
    for why, names in layers.items():
        if more := names[NAMED:]:
            print(*(f"{how}: {name}" for name in names), sep="\n")
        rest = f", and {len(more)} more that rank 0's log lists" if more else ""
        yield f"{how}, since {why}: {', '.join(names[:NAMED])}{rest}."
