"""What ranks do together. Only a backend imports a library of collectives."""

import pkgutil
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

import torch
from torch import nn

from launcher.errors import RequestError
from launcher.runtime.distributed.world import World
from launcher.runtime.stop_request import Stopped

T = TypeVar("T")

# By name, because a backend's library need not be installed.
BACKENDS = {"ddp": "launcher.runtime.distributed.ddp:DDP", "horovod": "launcher.runtime.distributed.horovod:Horovod"}


class Backend(Protocol):
    """Every rank makes the same calls in the same order."""

    world: World

    # On the host: these never wait for the device.

    def share(self, value: T) -> T:
        """Rank 0's value."""

    def gather(self, value: T) -> list[T]:
        """Every rank's value."""

    def any(self, flags: list[bool]) -> list[bool]:
        """For each flag, whether any rank has it set. Cheap enough for every step."""

    # On the device.

    def use(self, device: torch.device) -> None:
        """Called before those below."""

    def sum(self, tensor: torch.Tensor) -> torch.Tensor: ...

    def broadcast(self, tensors: Iterable[torch.Tensor]) -> None:
        """Overwrite them with rank 0's."""

    # Gradients, which end as the mean over the ranks.

    def wrap(self, model: nn.Module, compress: bool) -> nn.Module:
        """The module to train through. `compress` sends gradients as fp16."""

    def gradient_sync(self, last: bool) -> AbstractContextManager[None]:
        """Around a forward and backward pass. Those before a step's `last` only accumulate."""

    def finish_gradients(self) -> None: ...

    def zero_gradients(self) -> None: ...

    def close(self) -> None: ...


def connect(name: str, world: World) -> Backend:
    return pkgutil.resolve_name(BACKENDS[name])(world)


def run_on_rank_zero(backend: Backend, work: Callable[[], T]) -> T:
    """Do `work` on rank 0 alone. Every rank gets its result, or its refusal."""
    outcome: T | RequestError | Stopped | None = None
    if backend.world.is_rank_zero:
        try:
            outcome = work()
        except (RequestError, Stopped) as error:
            outcome = error
    outcome = backend.share(outcome)
    if isinstance(outcome, RequestError | Stopped):
        raise outcome
    return outcome  # type: ignore[return-value]
