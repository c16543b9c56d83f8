"""Which samples a rank loads for each step: arithmetic on the step, whatever the number of ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from launcher.data import draws
from launcher.spec.options.training import STRIDE

SHUFFLE, AUGMENT, MIX, RESIZE = range(4)  # separate streams of draws


class BatchRequest(NamedTuple):
    """One forward pass's worth of samples to load."""

    indices: NDArray[np.int64]
    keys: draws.Keys  # a sample's augmentation is a function of its key
    size: int

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.indices), self.size, self.size, 3


def even_parts(total: int, parts: int) -> list[slice]:
    """Consecutive slices whose lengths differ by one at most, the longer ones first."""
    size, longer = divmod(total, parts)
    return [slice(*ends) for ends in pairwise(part * size + min(part, longer) for part in range(parts + 1))]


@dataclass(frozen=True)
class TrainSampler:
    """Every batch is full: the few samples that an epoch's shuffle puts after the last one sit that epoch out."""

    samples: int
    batch_size: int
    micro_batch_size: int | None
    sizes: Sequence[int]  # of the images in each epoch; the last one goes on
    seed: int
    rank: int
    ranks: int
    repeats: int = 1  # of each sample within a batch
    in_step: bool = False  # every rank makes as many forward passes
    resize_every: int | None = None  # steps, after which one of `sizes` is drawn, whatever the epoch

    @property
    def steps_per_epoch(self) -> int:
        return self.samples // self.batch_size

    def micro_batches(self) -> list[slice]:
        """This rank's forward passes, as slices of the global batch."""
        shares = even_parts(self.batch_size, self.ranks)
        share = shares[self.rank]
        size = share.stop - share.start
        most = shares[0].stop if self.in_step else size
        parts = even_parts(size, -(-most // (self.micro_batch_size or most)))
        return [slice(share.start + part.start, share.start + part.stop) for part in parts]

    def micro_batch_sizes(self) -> list[int]:
        return [part.stop - part.start for part in self.micro_batches()]

    @property
    def room(self) -> int:
        """The bytes of the largest order's images."""
        return max(self.micro_batch_sizes()) * max(self.sizes) ** 2 * 3

    def batch_requests(self, steps: range) -> Iterator[BatchRequest]:
        """`steps` count from 0."""
        positions, parts = np.arange(self.samples, dtype=np.uint64), self.micro_batches()
        shuffled_for, distinct = None, -(-self.batch_size // self.repeats)
        for step in steps:
            epoch, batch = divmod(step, self.steps_per_epoch)
            if epoch != shuffled_for:
                shuffled, shuffled_for = np.argsort(draws.mix(draws.key(self.seed, SHUFFLE, epoch), positions)), epoch
                epoch_key = draws.key(self.seed, AUGMENT, epoch)
                size = self.sizes[min(epoch, len(self.sizes) - 1)]
            if self.resize_every:
                size = self.sizes[int(draws.key(self.seed, RESIZE, step // self.resize_every)[0]) % len(self.sizes)]
            for part in parts:
                taken = slice(batch * self.batch_size + part.start, batch * self.batch_size + part.stop)
                # A sample's repeats lie far apart, so that mixup does not pair them.
                chosen = batch * distinct + np.arange(part.start, part.stop) % distinct
                yield BatchRequest(shuffled[chosen], draws.mix(epoch_key, positions[taken]), size)


def growing_sizes(first: int, last: int, between: Sequence[float], epochs: int) -> list[int]:
    """For each epoch. They grow in strides, since each new size is compiled and tuned anew."""
    stages = [*range(first, last, STRIDE), last]
    start, end = (fraction * epochs for fraction in between)
    marks = np.linspace(end, start, len(stages) - 1)[::-1]
    # The last epoch is always at the full size, which validation is closest to.
    return [stages[np.count_nonzero(marks <= epoch)] for epoch in range(epochs - 1)] + [last]


def evenly_spaced(samples: int, limit: int | None) -> NDArray[np.int64]:
    count = min(samples, limit or samples)
    return np.arange(count) * samples // count


def validation_requests(
    samples: int, limit: int | None, batch: int, size: int, rank: int, ranks: int, views: int = 1
) -> list[BatchRequest]:
    """Each sample goes to exactly one rank, in `views` rows. A rank may get none."""
    chosen = evenly_spaced(samples, limit)
    mine = chosen[even_parts(len(chosen), ranks)[rank]]
    batches = (mine[start : start + batch].repeat(views) for start in range(0, len(mine), batch))
    return [BatchRequest(indices, indices.astype(np.uint64), size) for indices in batches]
