"""Random numbers as pure functions of counters, so that nothing has a state to save or replay.

This is SplitMix64's output function. It is part of what a checkpoint means: changing it changes a resumed run.
"""

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]


def mix(keys: Keys, counters: Keys) -> Keys:
    """An independent key for each pair."""
    x = keys + (counters + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def key(*counters: int) -> Keys:
    """One key, as an array of one."""
    result = np.zeros(1, np.uint64)
    for counter in counters:
        result = mix(result, np.array([counter], np.uint64))
    return result


def uniforms(keys: Keys, count: int) -> NDArray[np.float64]:
    """A row of `count` numbers in [0, 1) for each key."""
    return (mix(keys[:, None], np.arange(count, dtype=np.uint64)) >> np.uint64(11)) / 2.0**53
