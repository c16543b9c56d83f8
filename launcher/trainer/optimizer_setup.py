"""Building the optimizer and the gradient hooks. The job's options select parameters by patterns of their names."""

from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import torch

from launcher.errors import RequestError
from launcher.models.patterns import match_any_parameters, match_parameters
from launcher.models.weight_files import read_tensors
from launcher.runtime.distributed.backend import run_on_rank_zero
from launcher.runtime.hooks.gradients import Clipping, L1Penalty, Masks
from launcher.runtime.hooks.hook import Hook
from launcher.runtime.optimizers import build_optimizer
from launcher.spec.options.optimizer import NONZERO
from launcher.trainer.rank_context import RankContext

T = TypeVar("T")


def make_optimizer(rank: RankContext, batch_size: int) -> torch.optim.Optimizer:
    """Return the job's optimizer, with its learning rate scaled for the global batch size `batch_size`."""
    options = rank.job.optimizer
    scaled = options.model_copy(update={"lr": options.peak_rate(batch_size)})
    no_decay = match_any_parameters(rank.model, options.no_decay, "optimizer.no_decay")
    return build_optimizer(rank.precision.parameters, scaled, lr_multipliers(rank), no_decay)


def lr_multipliers(rank: RankContext) -> dict[str, float]:
    """Return the learning-rate factor of each parameter that `optimizer.multipliers` matches, by name."""
    return _expand_patterns(rank, rank.job.optimizer.multipliers, "optimizer.multipliers")


def gradient_hooks(rank: RankContext, restored: Mapping[str, Mapping[str, torch.Tensor]]) -> dict[str, Hook]:
    """Return the hooks for the L1 penalty, masks and clipping that the job asks for, by their checkpoint part names.

    `restored` holds the parts of the checkpoint that the run continues from. It is empty for a new run.
    """
    options, parameters = rank.job.optimizer, rank.precision.parameters
    hooks: dict[str, Hook] = {}
    if strengths := _expand_patterns(rank, options.l1, "optimizer.l1"):
        hooks["l1"] = L1Penalty([(parameters[name], strength) for name, strength in strengths.items()])
    if sources := _expand_patterns(rank, options.masks, "optimizer.masks"):
        masks = run_on_rank_zero(rank.backend, lambda: _load_masks(sources, parameters, restored))
        hooks["masks"] = Masks(parameters, masks)
    if options.clip_norm or options.clip_value:
        hooks["clipping"] = Clipping(list(parameters.values()), options.clip_norm, options.clip_value)
    return hooks


def _expand_patterns(rank: RankContext, by_pattern: Mapping[str, T], key: str) -> dict[str, T]:
    """Turn values by pattern into values by the name of each trainable parameter. The last pattern to match wins.

    `key` is the job option that the patterns come from, for error messages.
    """
    by_name = {
        name: value for pattern, value in by_pattern.items() for name in match_parameters(rank.model, pattern, key)
    }
    return {name: value for name, value in by_name.items() if name in rank.precision.parameters}


def _load_masks(
    sources: dict[str, str], parameters: dict[str, torch.Tensor], restored: Mapping[str, Mapping[str, torch.Tensor]]
) -> dict[str, torch.Tensor]:
    """Return a mask for each parameter name in `sources`. A mask in the checkpoint parts `restored` is kept.

    A source is a file of tensors, or NONZERO, which selects the weights that are not zero at present.
    """
    masks = {name: mask for name, mask in restored.get("masks", {}).items() if name in sources}
    files = {source: read_tensors(Path(source)) for source in {sources[n] for n in sources.keys() - masks} - {NONZERO}}
    for name in (name for name in sources if name not in masks):
        weight, source = restored.get("model", parameters)[name], sources[name]
        mask = weight != 0 if source == NONZERO else files[source].get(name)
        if mask is None or mask.shape != weight.shape:
            raise RequestError(f"optimizer.masks: {source} needs a tensor {name} of shape {list(weight.shape)}.")
        masks[name] = mask.cpu()
    return masks
