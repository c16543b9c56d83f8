"""Choosing the samples that a rank loads for each step.

The global batch is computed from the seed and the step, so it is the same for any number of ranks, and after a resume.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from launcher.data import random_keys
from launcher.spec.options.training import STRIDE

SHUFFLE, AUGMENT, MIX, RESIZE = range(4)  # Each use of random numbers has a stream of its own.


class BatchRequest(NamedTuple):
    """The samples to load for one forward pass."""

    indices: NDArray[np.int64]
    keys: random_keys.Keys  # One random key for each sample, which decides its augmentation.
    size: int  # The side of the square images, in pixels.

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the batch's images: (samples, height, width, 3)."""
        return len(self.indices), self.size, self.size, 3


def split_evenly(total: int, parts: int) -> list[slice]:
    """Split `total` items into `parts` consecutive slices whose lengths differ by one at most, the longer first."""
    size, longer = divmod(total, parts)
    return [slice(*ends) for ends in pairwise(part * size + min(part, longer) for part in range(parts + 1))]


@dataclass(frozen=True)
class TrainSampler:
    """Shuffles the training set for each epoch, and gives one rank its share of every global batch.

    Every batch is full: the few samples that a shuffle puts after the last full batch are skipped in that epoch.
    """

    samples: int  # The size of the training set.
    batch_size: int  # The global batch, over all ranks.
    micro_batch_size: int | None
    sizes: Sequence[int]  # The images' side in each epoch. Any later epochs use the last entry.
    seed: int
    rank: int
    ranks: int
    repeats: int = 1  # How often each sample appears within its batch (repeated augmentation).
    equal_passes: bool = False  # Whether all ranks must make the same number of forward passes, for sync batch norm.
    resize_every: int | None = None  # If set, a random one of `sizes` is drawn every so many steps, not by epoch.

    @property
    def steps_per_epoch(self) -> int:
        return self.samples // self.batch_size

    def micro_batches(self) -> list[slice]:
        """Return this rank's forward passes in a step, as slices of the global batch."""
        shares = split_evenly(self.batch_size, self.ranks)
        share = shares[self.rank]
        size = share.stop - share.start
        longest = shares[0].stop if self.equal_passes else size
        parts = split_evenly(size, -(-longest // (self.micro_batch_size or longest)))
        return [slice(share.start + part.start, share.start + part.stop) for part in parts]

    def micro_batch_sizes(self) -> list[int]:
        return [part.stop - part.start for part in self.micro_batches()]

    @property
    def max_batch_bytes(self) -> int:
        """The bytes that the images of this rank's largest micro-batch take."""
        return max(self.micro_batch_sizes()) * max(self.sizes) ** 2 * 3

    def batch_requests(self, steps: range) -> Iterator[BatchRequest]:
        """Yield a request for each of this rank's micro-batches, for each of `steps`, which count from 0."""
        positions, parts = np.arange(self.samples, dtype=np.uint64), self.micro_batches()
        shuffled_epoch, distinct = None, -(-self.batch_size // self.repeats)
        for step in steps:
            epoch, batch = divmod(step, self.steps_per_epoch)
            if epoch != shuffled_epoch:
                shuffled_epoch = epoch
                shuffled = np.argsort(random_keys.mix(random_keys.key(self.seed, SHUFFLE, epoch), positions))
                epoch_key = random_keys.key(self.seed, AUGMENT, epoch)
                size = self.sizes[min(epoch, len(self.sizes) - 1)]
            if self.resize_every:
                size = self.sizes[
                    int(random_keys.key(self.seed, RESIZE, step // self.resize_every)[0]) % len(self.sizes)
                ]
            for part in parts:
                slots = slice(batch * self.batch_size + part.start, batch * self.batch_size + part.stop)
                # A sample's repeats lie far apart, so that mixup does not pair them.
                chosen = batch * distinct + np.arange(part.start, part.stop) % distinct
                yield BatchRequest(shuffled[chosen], random_keys.mix(epoch_key, positions[slots]), size)


def growing_sizes(first: int, last: int, between: Sequence[float], epochs: int) -> list[int]:
    """Return the images' side for each epoch, which grows from `first` to `last` (progressive resizing).

    `between` gives the fractions of the training at which the growth starts and ends. The side grows by STRIDE pixels
    at a time, because kernels are compiled and tuned again for each new size.
    """
    stages = [*range(first, last, STRIDE), last]
    start, end = (fraction * epochs for fraction in between)
    growth_epochs = np.linspace(end, start, len(stages) - 1)[::-1]
    # The last epoch is always at the full size, which is closest to validation's.
    return [stages[np.count_nonzero(growth_epochs <= epoch)] for epoch in range(epochs - 1)] + [last]


def evenly_spaced(samples: int, limit: int | None) -> NDArray[np.int64]:
    """Return the indices of at most `limit` samples, spread evenly over `samples`. With no limit, return them all."""
    count = min(samples, limit or samples)
    return np.arange(count) * samples // count


def validation_requests(
    samples: int, limit: int | None, batch: int, size: int, rank: int, ranks: int, views: int = 1
) -> list[BatchRequest]:
    """Return this rank's validation batches, each of up to `batch` samples with images of side `size`.

    At most `limit` of the `samples` are used. Each goes to exactly one rank, where it takes `views` consecutive rows.
    A rank may get no samples.
    """
    chosen = evenly_spaced(samples, limit)
    share = chosen[split_evenly(len(chosen), ranks)[rank]]
    batches = (share[start : start + batch].repeat(views) for start in range(0, len(share), batch))
    return [BatchRequest(indices, indices.astype(np.uint64), size) for indices in batches]
