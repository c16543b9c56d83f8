"""Which filters are alike."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from launcher.compress.channels import Group, Reader
from launcher.compress.trim import filters_of

ROUNDS = 10
PLACES = 16  # of each sample


def responses(model: nn.Module, groups: Sequence[Group], exercise: Callable[[], None]) -> list[torch.Tensor]:
    """For each group, a row for each channel: what the next layers get from it, while `exercise` runs the model.

    Filters with like weights can respond quite differently after their batch norms, and merging those costs more.
    """
    seen: list[list[torch.Tensor]] = [[] for _ in groups]

    def note(number: int, reader: Reader, layer: nn.Module, given: Any) -> None:
        size = groups[number].size
        maps = given[0][:, reader.offset : reader.offset + size * reader.repeat].reshape(len(given[0]), size, -1)
        places = torch.linspace(0, maps.shape[2] - 1, min(PLACES, maps.shape[2])).long()
        seen[number].append(maps.detach()[:, :, places].transpose(0, 1).flatten(1).float().cpu())

    hooks = [
        model.get_submodule(reader.layer).register_forward_pre_hook(partial(note, number, reader))
        for number, group in enumerate(groups)
        for reader in group.readers
    ]
    exercise()
    for hook in hooks:
        hook.remove()
    # A side head does not run in inference.
    rows = (
        torch.cat(own, 1) if own else filters_of(model.state_dict(), g) for g, own in zip(groups, seen, strict=True)
    )
    return [own - own.mean(1, keepdim=True) for own in rows]


def clustered(filters: torch.Tensor, count: int) -> torch.Tensor:
    """k-means, from the filters that lie furthest apart. Each of those stays in its cluster, so none is empty."""
    apart = torch.cdist(filters, filters)
    seeds, nearest = [int(filters.norm(dim=1).argmax())], torch.full([len(filters)], torch.inf)
    while len(seeds) < count:
        nearest = torch.minimum(nearest, apart[seeds[-1]]).index_fill_(0, torch.tensor(seeds[-1]), -1)
        seeds.append(int(nearest.argmax()))
    cluster = apart[:, seeds].argmin(1)
    for _ in range(ROUNDS):
        cluster[seeds] = torch.arange(count)
        centres = torch.zeros(count, filters.shape[1]).index_add_(0, cluster, filters) / cluster.bincount()[:, None]
        before, cluster = cluster, torch.cdist(filters, centres).argmin(1)
        cluster[seeds] = torch.arange(count)
        if torch.equal(before, cluster):
            break
    return torch.tensor(seeds)[cluster]
