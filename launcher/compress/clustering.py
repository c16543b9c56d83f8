"""Clustering the filters that respond alike, for Centripetal SGD."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from launcher.compress.channels import ChannelGroup, Consumer
from launcher.compress.trim import filter_matrix

KMEANS_ITERATIONS = 10
POSITIONS_PER_MAP = 16


def channel_responses(model: nn.Module, groups: Sequence[ChannelGroup], run: Callable[[], None]) -> list[torch.Tensor]:
    """Return a matrix for each group, with a row for each channel: activations that the next layers receive from it.

    `run` runs the model on some samples. Activations are compared, not weights, because filters with similar weights
    can respond quite differently after their batch norms, and merging such filters costs more accuracy.
    """
    recorded: list[list[torch.Tensor]] = [[] for _ in groups]

    def record(index: int, consumer: Consumer, layer: nn.Module, args: Any) -> None:
        size = groups[index].size
        maps = args[0][:, consumer.offset : consumer.offset + size * consumer.repeat].reshape(len(args[0]), size, -1)
        positions = torch.linspace(0, maps.shape[2] - 1, min(POSITIONS_PER_MAP, maps.shape[2])).long()
        recorded[index].append(maps.detach()[:, :, positions].transpose(0, 1).flatten(1).float().cpu())

    hooks = [
        model.get_submodule(consumer.layer).register_forward_pre_hook(partial(record, index, consumer))
        for index, group in enumerate(groups)
        for consumer in group.consumers
    ]
    run()
    for hook in hooks:
        hook.remove()
    # An auxiliary head does not run in inference, so its filters are compared by their weights.
    pairs = zip(groups, recorded, strict=True)
    matrices = (torch.cat(parts, 1) if parts else filter_matrix(model.state_dict(), group) for group, parts in pairs)
    return [matrix - matrix.mean(1, keepdim=True) for matrix in matrices]


def cluster_filters(filters: torch.Tensor, count: int) -> torch.Tensor:
    """Cluster the rows of `filters` into `count` clusters by k-means, and return the index of each row's seed row.

    The seeds are chosen farthest-first. Each seed stays in its own cluster, so no cluster is empty.
    """
    distances = torch.cdist(filters, filters)
    seeds, to_nearest = [int(filters.norm(dim=1).argmax())], torch.full([len(filters)], torch.inf)
    while len(seeds) < count:
        to_nearest = torch.minimum(to_nearest, distances[seeds[-1]]).index_fill_(0, torch.tensor(seeds[-1]), -1)
        seeds.append(int(to_nearest.argmax()))
    cluster = distances[:, seeds].argmin(1)
    for _ in range(KMEANS_ITERATIONS):
        cluster[seeds] = torch.arange(count)
        centres = torch.zeros(count, filters.shape[1]).index_add_(0, cluster, filters) / cluster.bincount()[:, None]
        previous, cluster = cluster, torch.cdist(filters, centres).argmin(1)
        cluster[seeds] = torch.arange(count)
        if torch.equal(previous, cluster):
            break
    return torch.tensor(seeds)[cluster]
