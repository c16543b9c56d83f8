"""The optimizer and the hooks on gradients, from the patterns that a job gives."""

from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import torch

from launcher.errors import RequestError
from launcher.models.patterns import matching, matching_any
from launcher.models.weight_files import read_tensors
from launcher.runtime.distributed.backend import run_on_rank_zero
from launcher.runtime.hooks.gradients import Clipping, L1Penalty, Masks
from launcher.runtime.hooks.hook import Hook
from launcher.runtime.optimizers import build_optimizer
from launcher.spec.options.optimizer import NONZERO
from launcher.trainer.rank_context import RankContext

T = TypeVar("T")


def make_optimizer(rank: RankContext, batch_size: int) -> torch.optim.Optimizer:
    options = rank.job.optimizer
    scaled = options.model_copy(update={"lr": options.peak_rate(batch_size)})
    no_decay = matching_any(rank.model, options.no_decay, "optimizer.no_decay")
    return build_optimizer(rank.precision.parameters, scaled, lr_multipliers(rank), no_decay)


def lr_multipliers(rank: RankContext) -> dict[str, float]:
    return _by_parameter(rank, rank.job.optimizer.multipliers, "optimizer.multipliers")


def gradient_hooks(rank: RankContext, restored: Mapping[str, Mapping[str, torch.Tensor]]) -> dict[str, Hook]:
    """`restored` has the parts of the checkpoint that the run continues from, if any."""
    options, parameters = rank.job.optimizer, rank.precision.parameters
    hooks: dict[str, Hook] = {}
    if strengths := _by_parameter(rank, options.l1, "optimizer.l1"):
        hooks["l1"] = L1Penalty([(parameters[name], strength) for name, strength in strengths.items()])
    if sources := _by_parameter(rank, options.masks, "optimizer.masks"):
        hooks["masks"] = Masks(
            parameters, run_on_rank_zero(rank.backend, lambda: _masks(sources, parameters, restored))
        )
    if options.clip_norm or options.clip_value:
        hooks["clipping"] = Clipping(list(parameters.values()), options.clip_norm, options.clip_value)
    return hooks


def _by_parameter(rank: RankContext, by_pattern: Mapping[str, T], key: str) -> dict[str, T]:
    """Of those that are trained. The last pattern to match wins."""
    found = {name: value for pattern, value in by_pattern.items() for name in matching(rank.model, pattern, key)}
    return {name: value for name, value in found.items() if name in rank.precision.parameters}


def _masks(
    sources: dict[str, str], parameters: dict[str, torch.Tensor], restored: Mapping[str, Mapping[str, torch.Tensor]]
) -> dict[str, torch.Tensor]:
    masks = {name: mask for name, mask in restored.get("masks", {}).items() if name in sources}
    files = {source: read_tensors(Path(source)) for source in {sources[n] for n in sources.keys() - masks} - {NONZERO}}
    for name in (name for name in sources if name not in masks):
        weight, source = restored.get("model", parameters)[name], sources[name]
        mask = weight != 0 if source == NONZERO else files[source].get(name)
        if mask is None or mask.shape != weight.shape:
            raise RequestError(f"optimizer.masks: {source} needs a tensor {name} of shape {list(weight.shape)}.")
        masks[name] = mask.cpu()
    return masks
