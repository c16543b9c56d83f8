"""Random numbers as pure functions of counters, so that there is no generator state to save or replay.

A key is a 64-bit seed, and keys are derived by SplitMix64's output function. Checkpoints depend on that function:
changing it would change the samples and augmentations of a resumed run.
"""

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]


def mix(keys: Keys, counters: Keys) -> Keys:
    """Return an independent random key for each pair of a key and a counter. The two arrays broadcast."""
    x = keys + (counters + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def key(*counters: int) -> Keys:
    """Return the random key for these counters, such as (seed, stream, epoch), as an array of length 1."""
    result = np.zeros(1, np.uint64)
    for counter in counters:
        result = mix(result, np.array([counter], np.uint64))
    return result


def uniforms(keys: Keys, count: int) -> NDArray[np.float64]:
    """Return a row of `count` uniform random numbers in [0, 1) for each key."""
    return (mix(keys[:, None], np.arange(count, dtype=np.uint64)) >> np.uint64(11)) / 2.0**53
