"""Trimming: removing the pruned channels from a state dict.

A group's merge targets say, for each channel, which channel replaces it: the channel itself if it stays, its identical
twin if it is merged, and DROPPED if nothing replaces it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from launcher.compress.channels import ChannelGroup

DROPPED = -1
State = Mapping[str, Any]


def trim_state_dict(state: State, groups: Sequence[ChannelGroup], merge_targets: Sequence[Tensor]) -> dict[str, Any]:
    """Return a copy of the state dict without the channels that `merge_targets`, one for each group, merge or drop."""
    result = dict(state)
    for name, block_targets in input_targets(state, groups, merge_targets).items():
        # A merged channel's input weights are added to those of its twin, so that the layer's output does not change.
        blocks = []
        for block, targets in zip(state[name].chunk(len(block_targets)), block_targets, strict=True):
            summed = torch.zeros_like(block).index_add_(1, targets[targets != DROPPED], block[:, targets != DROPPED])
            blocks.append(summed[:, kept_mask(targets)])
        result[name] = torch.cat(blocks)
    for name, targets in row_targets(state, groups, merge_targets).items():
        result[name] = result[name][kept_mask(targets)]
    return result


def row_targets(state: State, groups: Sequence[ChannelGroup], merge_targets: Sequence[Tensor]) -> dict[str, Tensor]:
    """Translate the groups' merge targets into those of each tensor's rows (dimension 0), by the tensor's name.

    After a concatenation, one tensor has the rows of several groups.
    """
    by_tensor: dict[str, Tensor] = {}
    for group, targets in zip(groups, merge_targets, strict=True):
        for name, offset in group.rows:
            rows = by_tensor.setdefault(name, torch.arange(len(state[name])))
            rows[offset : offset + group.size] = (targets + offset).where(targets != DROPPED, DROPPED)
    return by_tensor


def input_targets(state: State, groups: Sequence[ChannelGroup], merge_targets: Sequence[Tensor]) -> dict[str, Tensor]:
    """Translate the groups' merge targets into those of each consuming weight's inputs (dimension 1), by its name.

    Each result has one row, or for a grouped convolution, one row for each of the convolution's groups.
    """
    by_weight: dict[str, Tensor] = {}
    for group, targets in zip(groups, merge_targets, strict=True):
        for layer, offset, repeat, conv_groups in group.consumers:
            width = state[name := f"{layer}.weight"].shape[1]
            inputs = by_weight.setdefault(name, torch.arange(width).repeat(conv_groups, 1))
            columns = (offset + targets[:, None] * repeat + torch.arange(repeat)) % width
            columns = columns.where(targets[:, None] != DROPPED, DROPPED)
            inputs.view(-1)[offset : offset + group.size * repeat] = columns.flatten()
    return by_weight


def filter_matrix(state: State, group: ChannelGroup) -> Tensor:
    """Return a matrix with a row for each channel of the group: its filter's weights, from all the group's layers."""
    return torch.cat([state[f"{layer}.weight"].detach().flatten(1).float().cpu() for layer in group.layers], 1)


def targets_from_mask(mask: Tensor) -> Tensor:
    """Return the merge targets that keep the channels where `mask` is true, and drop the others."""
    return torch.arange(mask.numel()).where(mask.flatten(), DROPPED)


def kept_mask(merge_targets: Tensor) -> Tensor:
    """Return a mask of the channels that remain after trimming, which are those that are their own merge target."""
    return merge_targets == torch.arange(len(merge_targets))
