"""Filling orders in worker processes, and moving the batches to the device."""

import functools
import os
import signal
import threading
import time
from collections.abc import Generator, Iterable
from typing import Any, NamedTuple, Protocol, cast

import cv2
import torch
from torch.utils.data import DataLoader

from launcher.data.sampler import Order

MAX_WORKERS = 16


class Loaded(NamedTuple):
    tensors: dict[str, torch.Tensor]
    unreadable: dict[str, str]  # a file's name, and what is wrong with it


class Dataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, order: Order) -> Loaded: ...


def auto_workers(cpus: int, device: torch.device) -> int:
    """A GPU needs one CPU to drive it, and the rest to feed it. A CPU spends nearly all its time on the model."""
    return min(MAX_WORKERS, max(1, cpus - 1) if device.type == "cuda" else cpus // 8)


def load(
    dataset: Dataset, orders: Iterable[Order], workers: int, device: torch.device
) -> Generator[Loaded, None, None]:
    """The filled orders, in order, on `device`. Close it to end the workers."""
    cv2.setNumThreads(0)
    on_gpu = device.type == "cuda"
    batches = DataLoader(
        cast(Any, dataset),
        batch_size=None,
        sampler=orders,
        num_workers=workers,
        pin_memory=on_gpu,
        worker_init_fn=_serve_only_the_rank,
        generator=torch.Generator(),  # or it would draw from the one that dropout uses
    )
    if not on_gpu:
        yield from batches
        return
    # The host runs ahead of the GPU, so on a stream of its own a copy overlaps the step before it.
    copying, computing = _copy_stream(device), torch.cuda.current_stream(device)
    for batch in batches:
        with torch.cuda.stream(copying):
            tensors = {name: tensor.to(device, non_blocking=True) for name, tensor in batch.tensors.items()}
        computing.wait_stream(copying)
        for tensor in tensors.values():
            tensor.record_stream(computing)
        yield Loaded(tensors, batch.unreadable)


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
