"""Filling orders in worker processes, straight into memory that the device copies from."""

import functools
import math
import mmap
import os
import signal
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader

from launcher.data import gpu_decoder
from launcher.data.decode import Pixels
from launcher.data.sampler import BatchRequest

MAX_WORKERS = 16
PREFETCH = 2  # orders for each worker
HELD = 2  # batches that the rank may still be using


class HostBatch(NamedTuple):
    arrays: dict[str, NDArray[Any]]  # the small parts of a batch, such as labels
    unreadable: dict[str, str]  # a file's name, and what is wrong with it
    undecoded: dict[int, gpu_decoder.Undecoded]


class DeviceBatch(NamedTuple):
    tensors: dict[str, torch.Tensor]
    unreadable: dict[str, str]


class Dataset(ABC):
    views = 1  # the rows of a validation batch that one sample takes
    most: int | None = None  # samples in a validation batch
    stack: tuple[int, ...] = ()  # a row's dimensions before an image's: a clip's frames, or (0,) for no `image`

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def fill(self, order: BatchRequest, images: Pixels) -> HostBatch:
        """Overwrite `images`, which holds an earlier batch."""


def auto_workers(cpus: int, device: torch.device) -> int:
    """A GPU needs one CPU to drive it, and the rest to feed it. A CPU spends nearly all its time on the model."""
    return min(MAX_WORKERS, max(1, cpus - 1) if device.type == "cuda" else cpus // 8)


def load(
    dataset: Dataset, batch_requests: Iterable[BatchRequest], room: int, workers: int, device: torch.device
) -> Generator[DeviceBatch, None, None]:
    """The filled orders, in order, on `device`. Close it to end the workers.

    `room` is the bytes of the largest, at one image a row. On a CPU, a batch's `image` is overwritten once the next
    but one is asked for.
    """
    cv2.setNumThreads(0)
    ring = _Ring(dataset, PREFETCH * workers + HELD, max(1, room * math.prod(dataset.stack)))
    forked: dict[str, Any] = {"prefetch_factor": PREFETCH, "multiprocessing_context": "fork"} if workers else {}
    loader = DataLoader(
        cast(Any, ring),
        batch_size=None,
        sampler=enumerate(batch_requests),
        num_workers=workers,
        collate_fn=lambda result: result,
        worker_init_fn=_serve_only_the_rank,
        generator=torch.Generator(),  # or it would draw from the one that dropout uses
        **forked,
    )
    results = iter(loader)  # the workers are forked before the memory is pinned
    with _to(device, ring) as move:
        for number, shape, filled in results:
            on_host = ({"image": ring.slot(number, shape)} if all(shape) else {}) | filled.arrays
            tensors = move({name: torch.from_numpy(array) for name, array in on_host.items()})
            if filled.undecoded:
                gpu_decoder.decode(filled.undecoded, torch.from_numpy(on_host["image"]), tensors["image"])
            yield DeviceBatch(tensors, filled.unreadable)


class _Ring:
    """Slots for batches, shared with the workers. The mapping has no name, so a small /dev/shm does not matter."""

    def __init__(self, dataset: Dataset, slots: int, room: int) -> None:
        self._dataset = dataset
        self.memory = np.frombuffer(mmap.mmap(-1, slots * room), np.uint8).reshape(slots, room)

    def slot(self, number: int, shape: tuple[int, ...]) -> Pixels:
        return self.memory[number % len(self.memory), : math.prod(shape)].reshape(shape)

    def __getitem__(self, numbered: tuple[int, BatchRequest]) -> tuple[int, tuple[int, ...], HostBatch]:
        number, order = numbered
        shape = (order.shape[0], *self._dataset.stack, *order.shape[1:])
        return number, shape, self._dataset.fill(order, self.slot(number, shape))


@contextmanager
def _to(device: torch.device, ring: _Ring) -> Iterator[Any]:
    """A function that moves a batch's tensors to the device."""
    if device.type != "cuda":
        yield lambda tensors: tensors
        return
    # The host runs ahead of the GPU, so on a stream of its own a copy overlaps the step before it.
    copying, computing, copies = _copy_stream(device), torch.cuda.current_stream(device), deque[Any]()

    def move(on_host: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        with torch.cuda.stream(copying):
            pinned = {name: tensor if name == "image" else tensor.pin_memory() for name, tensor in on_host.items()}
            tensors = {name: tensor.to(device, non_blocking=True) for name, tensor in pinned.items()}
        copies.append(copying.record_event())
        computing.wait_stream(copying)
        for tensor in tensors.values():
            tensor.record_stream(computing)
        if len(copies) == HELD:  # that slot goes to a worker next
            copies.popleft().synchronize()
        return tensors

    cuda = torch.cuda.cudart()
    torch.cuda.check_error(cuda.cudaHostRegister(ring.memory.ctypes.data, ring.memory.nbytes, 0))
    try:
        yield move
    finally:
        copying.synchronize()
        cuda.cudaHostUnregister(ring.memory.ctypes.data)


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """Only one, because the allocator keeps a pool of memory for each stream."""
    return torch.cuda.Stream(device)


def _serve_only_the_rank(worker: int) -> None:
    """Outlive a signal sent to the whole job, since the rank needs batches until it has saved; but not the rank."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    rank = os.getppid()

    def leave_with_the_rank() -> None:
        while os.getppid() == rank:
            time.sleep(0.2)
        os._exit(0)

    threading.Thread(target=leave_with_the_rank, daemon=True).start()
