"""Dropout before the classifier, and DropBlock (Ghiasi et al. 2018).

Both are added as PyTorch module hooks, so the names of the model's weights do not change.
"""

from collections.abc import Iterable

import torch
from torch import nn
from torch.nn import functional

from launcher.errors import RequestError
from launcher.models.patterns import find_head, match_any_parameters


def add_dropout(model: nn.Module, outputs: int, rate: float) -> None:
    """Apply dropout to the input of the model's head, which is the last layer that has `outputs` outputs."""
    head = model.get_submodule(find_head(model, outputs, "model.dropout"))
    head.register_forward_pre_hook(lambda layer, inputs: functional.dropout(inputs[0], rate, layer.training))


class DropBlock(nn.Module):
    """Zeroes random `size` x `size` squares of feature maps, and rescales the rest to keep the mean.

    Unlike in torchvision and timm, `rate` is a tensor, so changing it at each step does not recompile the model.
    """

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
        positions = (height - size + 1, width - size + 1)  # where a block's top left corner can be
        probability = self.rate * (height * width / (size**2 * positions[0] * positions[1]))
        corners = (torch.rand(*leading, *positions, device=maps.device) < probability).to(maps.dtype)
        mask = 1 - functional.max_pool2d(functional.pad(corners, [size - 1] * 4), size, stride=1)
        return maps * (mask * (mask.numel() / mask.sum(dtype=torch.float32).clamp(min=1)).to(maps.dtype))


def add_drop_block(model: nn.Module, patterns: Iterable[str], size: int) -> None:
    """In training, apply one shared `DropBlock` after every batch norm that `patterns` match. Its rate starts at 0."""
    matched = match_any_parameters(model, patterns, "model.drop_block_in")
    norms = [
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and f"{name}.weight" in matched
    ]
    if not norms:
        raise RequestError("model.drop_block_in names no batch norm. Name the last stages, such as [layer3, layer4].")
    drop_block = DropBlock(size)
    norms[0].add_module("drop_block", drop_block)  # As a submodule, it moves to the device with the model.
    for norm in norms:
        norm.register_forward_hook(lambda layer, inputs, output: drop_block(output) if model.training else output)
