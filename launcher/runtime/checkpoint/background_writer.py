"""Writing a checkpoint while training goes on."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy

import torch

from launcher.runtime.checkpoint.format import State

Parts = dict[str, State]


class BackgroundWriter:
    """One write at a time, from a copy on the host. The copy's memory is kept: fresh pages cost more than copying."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[str, str], torch.Tensor] = {}
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None

    def copy(self, parts: Mapping[str, State]) -> Parts:
        self.wait()
        on_gpu = False
        copies: Parts = {name: {} for name in parts}
        for name, state in parts.items():
            for key, value in state.items():
                if not torch.is_tensor(value):
                    copies[name][key] = deepcopy(value)
                    continue
                buffer = self._buffers.get((name, key))
                if buffer is None or (buffer.shape, buffer.dtype) != (value.shape, value.dtype):
                    buffer = self._buffers[name, key] = torch.empty_like(value, device="cpu", pin_memory=value.is_cuda)
                copies[name][key] = buffer.copy_(value.detach(), non_blocking=True)
                on_gpu |= value.is_cuda
        if on_gpu:
            torch.cuda.current_stream().synchronize()
        return copies

    def write(self, parts: Mapping[str, State], write: Callable[[Parts], None]) -> None:
        self._writing = self._thread.submit(write, self.copy(parts))

    def check(self) -> None:
        """Raise what a finished write raised."""
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()
