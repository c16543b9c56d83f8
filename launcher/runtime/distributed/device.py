"""Choosing the device, with every rank agreeing on its kind."""

import ctypes
import platform
import socket
from collections.abc import Callable

import torch

from launcher.errors import RequestError
from launcher.runtime.distributed.backend import Backend


def choose_device(wants_gpu: bool, backend: Backend, notice: Callable[[str], None]) -> torch.device:
    world = backend.world
    visible = torch.cuda.device_count() if wants_gpu and torch.cuda.is_available() else 0
    device = torch.device("cpu")
    seen = backend.gather((socket.gethostname(), visible, world.local_size))
    if any(gpus for _, gpus, _ in seen):
        for host, gpus, ranks in seen:
            if gpus < ranks:
                raise RequestError(
                    f"{host} has {ranks} ranks, but torch sees {gpus} GPUs there. Check `nvidia-smi` on it; "
                    "each rank must see all of its node's GPUs, so do not use --gpus-per-task."
                )
        device = torch.device("cuda", world.local_rank)
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    elif wants_gpu:
        notice(f"The job asks for GPUs, but torch {torch.__version__} can use none here. It runs on the CPU.")
    if device.type == "cpu":
        keep_freed_memory()
    backend.use(device)
    return device


M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the kernel, which then has to map and zero it anew at every step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
