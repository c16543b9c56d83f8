"""fp32, bf16 and fp16 arithmetic: autocast, the loss scale, and master weights."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from launcher.errors import UnrecoverableError
from launcher.models.patterns import NORMS
from launcher.runtime.distributed.backend import Backend
from launcher.runtime.divergence import MAX_BAD_STEPS

DTYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp16-master": torch.float16,
    "fp16-pure": torch.float16,
}


def native_precisions(device: torch.device) -> list[str]:
    """Return the precisions that the device computes without emulation, the best first."""
    if device.type == "cuda":
        major = torch.cuda.get_device_capability(device)[0]
        fp16 = ["fp16", "fp16-master", "fp16-pure"] if major >= 7 else []
        return ["bf16", *fp16, "fp32"] if major >= 8 else [*fp16, "fp32"]
    # Without the AVX-512 bf16 instructions, a CPU runs bf16 at half the speed of fp32.
    return ["bf16", "fp32"] if torch.cpu._is_avx512_bf16_supported() else ["fp32"]


def choose_precision(asked: str, device: torch.device, backend: Backend, notice: Callable[[str], None]) -> str:
    """Return the precision to use for the `train.precision` that was `asked` for. Every rank must call this.

    `auto` gives the best precision that is native on every rank. An emulated precision is allowed, with a `notice`.
    """
    by_rank = backend.gather(native_precisions(device))
    native = [name for name in by_rank[0] if all(name in names for names in by_rank)]
    if asked == "auto":
        return native[0]
    if asked not in native:
        hardware = device.type.upper()
        notice(f"This {hardware} emulates {asked}, which is slow. train.precision=auto would use {native[0]}.")
    return asked


class Precision:
    """Applies the precision `name` to training: autocast, loss scaling, and fp16 weights, which it converts in place.

    Create it before the optimizer, and give the optimizer `parameters`. These are the model's trainable parameters or,
    with fp16-master, their fp32 master copies. `static_scale` is a fixed loss scale to use in place of a dynamic one.
    """

    def __init__(self, name: str, model: nn.Module, device: torch.device, static_scale: float | None = None) -> None:
        self.name, self._device, self._static_scale = name, device, static_scale
        scales_loss = name in ("fp16", "fp16-master")
        self._scaler = torch.amp.GradScaler(device.type, static_scale or 2.0**16, enabled=scales_loss)
        self._skipped = torch.zeros((), device=device)  # how many steps in a row overflowed under a static scale
        if name == "fp16-pure":
            model.half()
        self._masters: dict[nn.Parameter, torch.Tensor] = {}  # each fp16 parameter's fp32 master copy
        if name == "fp16-master":
            for module in (module for module in model.modules() if not isinstance(module, NORMS)):
                for weight in module.parameters(recurse=False):
                    if weight.dtype == torch.float32:
                        self._masters[weight] = weight.detach().clone()
                        weight.data = weight.data.half()
        trainable = ((name, weight) for name, weight in model.named_parameters() if weight.requires_grad)
        self.parameters = {name: self._masters.get(weight, weight) for name, weight in trainable}

    def autocast(self) -> AbstractContextManager[Any]:
        enabled = self.name != "fp32"
        return torch.autocast(self._device.type, DTYPES[self.name] if enabled else None, enabled)

    def backward(self, loss: torch.Tensor) -> None:
        """Run the backward pass on `loss`, multiplied by the loss scale if there is one."""
        self._scaler.scale(loss).backward()

    def unscale(self, optimizer: torch.optim.Optimizer) -> None:
        """Copy the gradients to the master weights, if any, and divide them by the loss scale."""
        half_gradients, master_gradients = [], []
        for weight, master in self._masters.items():
            master.grad = None if weight.grad is None else torch.empty_like(master)
            if weight.grad is not None and master.grad is not None:
                half_gradients.append(weight.grad)
                master_gradients.append(master.grad)
        if half_gradients:
            torch._foreach_copy_(master_gradients, half_gradients)
        self._scaler.unscale_(optimizer)

    def update(self, optimizer: torch.optim.Optimizer) -> None:
        """Step the optimizer, update the loss scale, and copy the master weights, if any, back into the model.

        An overflow skips the step. It does so on every rank, since all ranks hold the same averaged gradients.
        """
        self._scaler.step(optimizer)
        self._scaler.update()
        if self._static_scale:
            # GradScaler halves its scale after an overflow. Scaling a 1 reads that without waiting for the device.
            overflowed = self._scaler.scale(torch.ones_like(self._skipped)) < 0.75 * self._static_scale
            self._skipped = (self._skipped + 1) * overflowed
            self._scaler.update(self._static_scale)
        if self._masters:
            with torch.no_grad():
                torch._foreach_copy_(list(self._masters), list(self._masters.values()))

    def check_overflows(self) -> None:
        """Raise an error if a static loss scale has made too many steps in a row overflow. Waits for the device."""
        if self._static_scale and (skipped := int(self._skipped)) >= MAX_BAD_STEPS:
            advice = "Resume with a lower train.loss_scale, or with train.loss_scale=dynamic."
            raise UnrecoverableError(f"The last {skipped} steps overflowed. {advice}")

    def state_dict(self) -> dict[str, Any]:
        return self._scaler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The state is empty if it was saved under a precision that has no loss scale.
        if state and not self._static_scale:
            self._scaler.load_state_dict(state)

    def master_of(self, tensor: Any) -> Any:
        """Return the fp32 master copy of a parameter that has one, or else `tensor` itself."""
        return self._masters.get(tensor, tensor) if isinstance(tensor, nn.Parameter) else tensor


class FullWeights:
    """Saves and restores the model's weights in fp32, so that a run can resume from them in any precision."""

    def __init__(self, model: nn.Module, precision: Precision) -> None:
        self._model, self._precision = model, precision

    def state_dict(self) -> dict[str, Any]:
        state = {name: self._precision.master_of(v) for name, v in self._model.state_dict(keep_vars=True).items()}
        return {name: v.float() if torch.is_tensor(v) and v.dtype == torch.half else v for name, v in state.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The model's own state dict is refilled because some layers need the version metadata that it carries.
        versioned = self._model.state_dict()
        versioned.clear()
        versioned.update(state)
        self._model.load_state_dict(versioned)
        for name, weight in self._model.named_parameters():
            self._precision.master_of(weight).detach().copy_(state[name])
