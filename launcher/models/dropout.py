"""Dropout before the classifier, and DropBlock (Ghiasi et al. 2018). As hooks, they leave the weights' names alone."""

from collections.abc import Iterable

import torch
from torch import nn
from torch.nn import functional

from launcher.errors import RequestError
from launcher.models.patterns import head_of, matching_any


def add_dropout(model: nn.Module, outputs: int, rate: float) -> None:
    head = model.get_submodule(head_of(model, outputs, "model.dropout"))
    head.register_forward_pre_hook(lambda layer, given: functional.dropout(given[0], rate, layer.training))


class DropBlock(nn.Module):
    """Unlike torchvision's and timm's, its rate is a tensor, so a compiled model is not compiled anew each step."""

    rate: torch.Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("rate", torch.zeros(()), persistent=False)

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        if maps.dim() != 4 or min(maps.shape[2:]) == 1:
            return maps
        *leading, height, width = maps.shape
        size = min(self.size, height, width)
        corners = (height - size + 1, width - size + 1)
        chance = self.rate * (height * width / (size**2 * corners[0] * corners[1]))
        seeds = (torch.rand(*leading, *corners, device=maps.device) < chance).to(maps.dtype)
        kept = 1 - functional.max_pool2d(functional.pad(seeds, [size - 1] * 4), size, stride=1)
        return maps * (kept * (kept.numel() / kept.sum(dtype=torch.float32).clamp(min=1)).to(maps.dtype))


def add_drop_block(model: nn.Module, patterns: Iterable[str], size: int) -> None:
    chosen, drop = matching_any(model, patterns, "model.drop_block_in"), DropBlock(size)
    norms = [
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and f"{name}.weight" in chosen
    ]
    if not norms:
        raise RequestError("model.drop_block_in names no batch norm. Name the last stages, such as [layer3, layer4].")
    norms[0].add_module("drop_block", drop)  # so that it moves to the device with the model
    for norm in norms:
        norm.register_forward_hook(lambda layer, given, output: drop(output) if model.training else output)
