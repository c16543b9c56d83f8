"""Removing channels from a state dict.

A group's `merge_targets` has, for each channel, the channel that stands for it: itself if it stays, its twin
if it is merged, and GONE if it is dropped.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from launcher.compress.channels import Group

GONE = -1
State = Mapping[str, Any]


def trimmed(state: State, groups: Sequence[Group], merge_targets: Sequence[torch.Tensor]) -> dict[str, Any]:
    result = dict(state)
    for name, places in input_targets(state, groups, merge_targets).items():
        # What a merged channel contributed, its twin now does.
        weight, parts = state[name], []
        for block, own in zip(weight.chunk(len(places)), places, strict=True):
            summed = torch.zeros_like(block).index_add_(1, own[own != GONE], block[:, own != GONE])
            parts.append(summed[:, staying(own)])
        result[name] = torch.cat(parts)
    for name, own in row_targets(state, groups, merge_targets).items():
        result[name] = result[name][staying(own)]
    return result


def row_targets(
    state: State, groups: Sequence[Group], merge_targets: Sequence[torch.Tensor]
) -> dict[str, torch.Tensor]:
    """The same for each tensor's rows, which may be those of several groups."""
    found: dict[str, torch.Tensor] = {}
    for group, own in zip(groups, merge_targets, strict=True):
        for name, offset in group.rows:
            every = found.setdefault(name, torch.arange(len(state[name])))
            every[offset : offset + group.size] = (own + offset).where(own != GONE, GONE)
    return found


def input_targets(
    state: State, groups: Sequence[Group], merge_targets: Sequence[torch.Tensor]
) -> dict[str, torch.Tensor]:
    """The same for each weight's columns: a row for each group of a convolution."""
    found: dict[str, torch.Tensor] = {}
    for group, own in zip(groups, merge_targets, strict=True):
        for layer, offset, repeat, parts in group.readers:
            columns = state[name := f"{layer}.weight"].shape[1]
            every = found.setdefault(name, torch.arange(columns).repeat(parts, 1))
            places = ((offset + own[:, None] * repeat + torch.arange(repeat)) % columns).where(
                own[:, None] != GONE, GONE
            )
            every.view(-1)[offset : offset + group.size * repeat] = places.flatten()
    return found


def filters_of(state: State, group: Group) -> torch.Tensor:
    """A row for each channel: all the weights that make it."""
    return torch.cat([state[f"{layer}.weight"].detach().flatten(1).float().cpu() for layer in group.layers], 1)


def keeping(mask: torch.Tensor) -> torch.Tensor:
    """The homes with which the other channels are dropped."""
    return torch.arange(mask.numel()).where(mask.flatten(), GONE)


def staying(merge_targets: torch.Tensor) -> torch.Tensor:
    return merge_targets == torch.arange(len(merge_targets))
