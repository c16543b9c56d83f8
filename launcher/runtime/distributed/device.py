"""Choosing each rank's device, so that either all ranks use GPUs or none does."""

import ctypes
import platform
import socket
from collections.abc import Callable

import torch

from launcher.errors import RequestError
from launcher.runtime.distributed.backend import Backend


def choose_device(wants_gpu: bool, backend: Backend, notice: Callable[[str], None]) -> torch.device:
    """Return this rank's device, and prepare torch and the backend for it. Every rank must call this.

    If GPUs are wanted but no rank sees any, the CPU is used and `notice` tells the user. If some rank sees GPUs, a node
    that has fewer GPUs than ranks is an error.
    """
    world = backend.world
    visible_gpus = torch.cuda.device_count() if wants_gpu and torch.cuda.is_available() else 0
    device = torch.device("cpu")
    reports = backend.gather((socket.gethostname(), visible_gpus, world.local_size))
    if any(gpus for _, gpus, _ in reports):
        for host, gpus, ranks in reports:
            if gpus < ranks:
                raise RequestError(
                    f"{host} has {ranks} ranks, but torch sees {gpus} GPUs there. Check `nvidia-smi` on it; "
                    "each rank must see all of its node's GPUs, so do not use --gpus-per-task."
                )
        device = torch.device("cuda", world.local_rank)
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    elif wants_gpu:
        notice(f"The job asks for GPUs, but torch {torch.__version__} cannot use any here. It runs on the CPU.")
    if device.type == "cpu":
        keep_freed_memory()
    backend.set_device(device)
    return device


M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # mallopt's parameter numbers, from glibc's malloc.h


def keep_freed_memory() -> None:
    """Make glibc keep freed memory for reuse.

    By default it returns each large tensor's memory to the kernel, which must map and zero it again at every step.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
