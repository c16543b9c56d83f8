"""The `ddp` backend: gloo between the hosts' processes, and NCCL between GPUs."""

import inspect
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from launcher.runtime.distributed.mpi import agreed_master
from launcher.runtime.distributed.world import World

T = TypeVar("T")


class DDP:
    def __init__(self, world: World) -> None:
        self.world = world
        if world.size == 1:
            dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
        else:
            with nullcontext(world.master) if world.master else agreed_master(world) as (host, port):
                # Through the environment, because only then does torch use the store that torchrun has already opened.
                os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port))
                dist.init_process_group("gloo", rank=world.rank, world_size=world.size)
        self._devices: Any = None  # the group for tensors on the device

    def share(self, value: T) -> T:
        if self.world.size == 1:
            return value
        box = [value]
        dist.broadcast_object_list(box, src=0)
        return box[0]

    def gather(self, value: T) -> list[T]:
        values = [value] * self.world.size
        dist.all_gather_object(values, value)
        return values

    def any(self, flags: list[bool]) -> list[bool]:
        counts = torch.tensor(flags, dtype=torch.int32)
        dist.all_reduce(counts)
        return counts.bool().tolist()

    def use(self, device: torch.device) -> None:
        if device.type == "cuda" and self._devices is None:
            self._devices = dist.new_group(backend="nccl")

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        total = tensor.clone()
        dist.all_reduce(total, group=self._devices)
        return total

    def broadcast(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            dense = tensor.detach().contiguous()
            dist.broadcast(dense, src=0, group=self._devices)
            tensor.detach().copy_(dense)

    def wrap(self, model: nn.Module, compress: bool) -> nn.Module:
        # The weights have been broadcast, and training never reads batch norm's running statistics.
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        no_buffers: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        self._wrapped = DistributedDataParallel(
            model, process_group=self._devices, init_sync=False, gradient_as_bucket_view=True, **no_buffers
        )
        if compress:
            self._wrapped.register_comm_hook(self._devices, fp16_compress_hook)
        return self._wrapped

    def gradient_sync(self, last: bool) -> AbstractContextManager[None]:
        return nullcontext() if last else self._wrapped.no_sync()

    def finish_gradients(self) -> None:
        """The last backward pass has done it."""

    def zero_gradients(self) -> None:
        self._wrapped.zero_grad(set_to_none=True)

    def close(self) -> None:
        dist.barrier()
        dist.destroy_process_group()
