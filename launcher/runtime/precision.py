"""fp32, bf16 and fp16 arithmetic: autocast, the loss scale, and master weights."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from launcher.errors import UnrecoverableError
from launcher.models.patterns import NORMS
from launcher.runtime.distributed.backend import Backend
from launcher.runtime.divergence import PATIENCE

DTYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp16-master": torch.float16,
    "fp16-pure": torch.float16,
}


def native_precisions(device: torch.device) -> list[str]:
    """What the hardware does without emulation, the best first."""
    if device.type == "cuda":
        generation = torch.cuda.get_device_capability(device)[0]
        return ["bf16"] * (generation >= 8) + ["fp16", "fp16-master", "fp16-pure"] * (generation >= 7) + ["fp32"]
    # Without these instructions, bf16 runs at half the speed of fp32.
    return ["bf16"] * torch.cpu._is_avx512_bf16_supported() + ["fp32"]


def choose_precision(asked: str, device: torch.device, backend: Backend, notice: Callable[[str], None]) -> str:
    everywhere = backend.gather(native_precisions(device))
    native = [name for name in everywhere[0] if all(name in names for names in everywhere)]
    if asked == "auto":
        return native[0]
    if asked not in native:
        notice(
            f"This {device.type.upper()} emulates {asked}, which is slow. train.precision=auto would use {native[0]}."
        )
    return asked


class Precision:
    """Made before the optimizer, which updates `parameters`: with fp16-master, fp32 copies of the model's."""

    def __init__(self, name: str, model: nn.Module, device: torch.device, static_scale: float | None = None) -> None:
        self.name, self._device, self._static_scale = name, device, static_scale
        self._scaler = torch.amp.GradScaler(
            device.type, static_scale or 2.0**16, enabled=name in ("fp16", "fp16-master")
        )
        self._skipped = torch.zeros((), device=device)  # steps in a row
        if name == "fp16-pure":
            model.half()
        self._masters: dict[nn.Parameter, torch.Tensor] = {}
        if name == "fp16-master":
            for module in (module for module in model.modules() if not isinstance(module, NORMS)):
                for weight in module.parameters(recurse=False):
                    if weight.dtype == torch.float32:
                        self._masters[weight] = weight.detach().clone()
                        weight.data = weight.data.half()
        trained = ((name, weight) for name, weight in model.named_parameters() if weight.requires_grad)
        self.parameters = {name: self._masters.get(weight, weight) for name, weight in trained}

    def autocast(self) -> AbstractContextManager[Any]:
        enabled = self.name != "fp32"
        return torch.autocast(self._device.type, DTYPES[self.name] if enabled else None, enabled)

    def backward(self, loss: torch.Tensor) -> None:
        self._scaler.scale(loss).backward()

    def unscale(self, optimizer: torch.optim.Optimizer) -> None:
        """After this the gradients of `parameters` are the true ones."""
        halves, fulls = [], []
        for weight, master in self._masters.items():
            master.grad = None if weight.grad is None else torch.empty_like(master)
            if weight.grad is not None and master.grad is not None:
                halves.append(weight.grad)
                fulls.append(master.grad)
        if halves:
            torch._foreach_copy_(fulls, halves)
        self._scaler.unscale_(optimizer)

    def update(self, optimizer: torch.optim.Optimizer) -> None:
        """An overflow skips the step. It does so on every rank, since they all hold the same reduced gradients."""
        self._scaler.step(optimizer)
        self._scaler.update()
        if self._static_scale:
            overflowed = self._scaler.scale(torch.ones_like(self._skipped)) < 0.75 * self._static_scale
            self._skipped = (self._skipped + 1) * overflowed
            self._scaler.update(self._static_scale)
        if self._masters:
            with torch.no_grad():
                torch._foreach_copy_(list(self._masters), list(self._masters.values()))

    def check(self) -> None:
        """It waits for the device."""
        if self._static_scale and (skipped := int(self._skipped)) >= PATIENCE:
            raise UnrecoverableError(
                f"The last {skipped} steps overflowed. Resume with a lower train.loss_scale, or dynamic."
            )

    def state_dict(self) -> dict[str, Any]:
        return self._scaler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state and not self._static_scale:  # empty if it was saved in a precision without a loss scale
            self._scaler.load_state_dict(state)

    def master_of(self, tensor: Any) -> Any:
        return self._masters.get(tensor, tensor) if isinstance(tensor, nn.Parameter) else tensor


class FullWeights:
    """The model as a part of a checkpoint: at full precision, so that any precision can continue from it."""

    def __init__(self, model: nn.Module, precision: Precision) -> None:
        self._model, self._precision = model, precision

    def state_dict(self) -> dict[str, Any]:
        state = {name: self._precision.master_of(v) for name, v in self._model.state_dict(keep_vars=True).items()}
        return {name: v.float() if torch.is_tensor(v) and v.dtype == torch.half else v for name, v in state.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        versioned = self._model.state_dict()  # some layers need the versions that it carries
        versioned.clear()
        versioned.update(state)
        self._model.load_state_dict(versioned)
        for name, weight in self._model.named_parameters():
            self._precision.master_of(weight).detach().copy_(state[name])
