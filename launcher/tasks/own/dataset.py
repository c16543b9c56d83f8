"""Batches from a user's map-style dataset."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from launcher.data.decode import Pixels
from launcher.data.loader import Dataset, HostBatch
from launcher.data.sampler import BatchRequest
from launcher.errors import RequestError

NAMED, NUMBERED, ALONE = "named ", "numbered ", "alone"  # a sample is a dict, a tuple, or one tensor


@dataclass(frozen=True)
class OwnSamples(Dataset):
    """Whatever a sample draws from Python's, NumPy's or torch's generator is a function of its key."""

    samples: Any
    most: int | None = None
    stack = (0,)

    def __len__(self) -> int:
        return len(self.samples)

    def fill(self, order: BatchRequest, images: Pixels) -> HostBatch:
        rows = []
        with _generators_restored(), torch.autocast("cpu", enabled=False):  # a validation loads under its autocast
            for index, key in zip(order.indices.tolist(), order.keys.tolist(), strict=True):
                seed_generators(key)
                rows.append(_parts(self.samples[index]))
        return HostBatch({name: _stacked(name, rows) for name in rows[0]} | {"index": order.indices}, {}, {})


def seed_generators(key: int) -> None:
    random.seed(key)
    np.random.seed(key % 2**32)
    torch.default_generator.manual_seed(key)


def as_given(batch: Mapping[str, torch.Tensor]) -> Any:
    """In the form that the samples had."""
    if ALONE in batch:
        return batch[ALONE]
    named = {name.removeprefix(NAMED): part for name, part in batch.items() if name.startswith(NAMED)}
    return named or tuple(part for name, part in batch.items() if name.startswith(NUMBERED))


def _parts(sample: Any) -> dict[str, Any]:
    if isinstance(sample, Mapping):
        return {f"{NAMED}{name}": part for name, part in sample.items()}
    if isinstance(sample, tuple | list):
        return {f"{NUMBERED}{number}": part for number, part in enumerate(sample)}
    return {ALONE: sample}


def _stacked(name: str, rows: list[dict[str, Any]]) -> np.ndarray:
    try:
        return torch.stack([torch.as_tensor(row[name]) for row in rows]).numpy()
    except (TypeError, ValueError, RuntimeError, KeyError) as error:
        part = "The samples" if name == ALONE else f"Part {name.partition(' ')[2]} of the samples"
        raise RequestError(
            f"task: {part} cannot be stacked ({error}). Give tensors, arrays or numbers of one shape; "
            "or, if only validation samples differ in size, set val_batch_size = 1 in the task."
        ) from None


@contextmanager
def _generators_restored() -> Iterator[None]:
    """Without loader workers, they are also the model's."""
    of_python, of_numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        yield
    random.setstate(of_python)
    np.random.set_state(of_numpy)
