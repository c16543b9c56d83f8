"""The `horovod` backend.

Gradients go to Horovod from hooks, as its DistributedOptimizer sends them. That class is not used because it must wrap
the optimizer that owns the model's parameters, which with master weights there is not, and cannot take channels-last.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import torch
from torch import nn

from launcher.errors import RequestError
from launcher.runtime.distributed.mpi import check_size
from launcher.runtime.distributed.world import World

try:
    import horovod.torch as hvd
except ImportError as error:
    raise RequestError(f"backend: horovod did not load: {error}. containers/build-horovod.sh builds it.") from None

T = TypeVar("T")


class Horovod:
    def __init__(self, world: World) -> None:
        if not hasattr(hvd, "init"):  # it imports all the same
            raise RequestError("This Horovod was built for another torch. containers/build-horovod.sh builds it anew.")
        hvd.init()
        check_size("Horovod's MPI", hvd.size(), world)
        self.world = world
        self._last = False
        self._sent: dict[str, tuple[int, torch.Tensor]] = {}

    def share(self, value: T) -> T:
        return hvd.broadcast_object(value, name="share") if self.world.size > 1 else value

    def gather(self, value: T) -> list[T]:
        return hvd.allgather_object(value, name="gather")

    def any(self, flags: list[bool]) -> list[bool]:
        return hvd.allreduce(torch.tensor(flags, dtype=torch.int32), op=hvd.Sum).bool().tolist()

    def use(self, device: torch.device) -> None:
        if device.type == "cuda" and not hvd.cuda_built():
            raise RequestError("This Horovod was built without CUDA. Build it with HOROVOD_GPU_OPERATIONS=NCCL.")

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        return hvd.allreduce(tensor.reshape(-1), op=hvd.Sum).reshape(tensor.shape)

    def broadcast(self, tensors: Iterable[torch.Tensor]) -> None:
        # As bytes, since Horovod knows neither bool nor bf16.
        pairs = [(tensor.detach(), tensor.detach().flatten().clone()) for tensor in tensors if tensor.numel()]
        for handle in [hvd.broadcast_async_(flat.view(torch.uint8), 0) for _, flat in pairs]:
            hvd.synchronize(handle)
        for tensor, flat in pairs:
            tensor.copy_(flat.view(tensor.shape))

    def wrap(self, model: nn.Module, compress: bool) -> nn.Module:
        self._weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._compress = compress
        for name, weight in self._weights.items():
            weight.register_post_accumulate_grad_hook(partial(self._send, name))
        return model

    @contextmanager
    def gradient_sync(self, last: bool) -> Iterator[None]:
        self._last = last
        yield

    def _send(self, name: str, weight: torch.Tensor) -> None:
        if self._last:
            gradient = _in_memory_order(weight)
            wire = gradient.half() if self._compress else gradient
            wire = wire.float() if wire.dtype == torch.bfloat16 else wire
            # Divided before the sum, which in fp16 could overflow.
            handle = hvd.allreduce_async_(wire, name=name, op=hvd.Sum, prescale_factor=1 / self.world.size)
            self._sent[name] = handle, wire

    def finish_gradients(self) -> None:
        for name, weight in self._weights.items():
            if name not in self._sent:  # unused on this rank, while the others wait for it
                self._send(name, weight)
        for name, (handle, wire) in self._sent.items():
            hvd.synchronize(handle)
            if wire.dtype != self._weights[name].dtype:
                _in_memory_order(self._weights[name]).copy_(wire)
        self._sent = {}

    def zero_gradients(self) -> None:
        for weight in self._weights.values():
            weight.grad = None

    def close(self) -> None:
        self.any([False])
        hvd.shutdown()


def _in_memory_order(weight: torch.Tensor) -> torch.Tensor:
    """The gradient as a flat view, which is all the same to a sum whether it is channels-last or not."""
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad.as_strided([weight.grad.numel()], [1])
