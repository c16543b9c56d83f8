"""A model with the fewer channels that pruning left."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from launcher.errors import RequestError

# By layer, those of "outputs", "inputs" and "groups" that are not the original's. Checkpoints store it as JSON.
Widths = dict[str, dict[str, int]]
METADATA = "launcher.widths.1"  # its key in a safetensors file


def widths_for(model: nn.Module, state: Mapping[str, Any]) -> Widths:
    """What would make `state` fit."""
    widths: Widths = {}
    for name, own in model.state_dict().items():
        if torch.is_tensor(own) and (shape := state[name].shape) != own.shape:
            layer: Any = model.get_submodule(path := name.rpartition(".")[0])
            changes, groups = widths.setdefault(path, {}), getattr(layer, "groups", 1)
            if shape[0] != len(own):
                changes["outputs"] = shape[0]
            if own.dim() > 1 and 1 < groups == layer.in_channels == layer.out_channels:
                changes["inputs"] = changes["groups"] = shape[0]
            elif own.dim() > 1 and shape[1] != own.shape[1]:
                changes["inputs"] = shape[1] * groups
    return widths


def combined(first: Widths, then: Widths) -> Widths:
    return {layer: first.get(layer, {}) | then.get(layer, {}) for layer in first | then}


def narrow(model: nn.Module, widths: Widths) -> None:
    """In place. Each tensor keeps its first rows and columns, so a layer that is not loaded is still initialised."""
    layers: dict[str, Any] = dict(model.named_modules())
    for name, changes in widths.items():
        if not isinstance(
            layer := layers.get(name), nn.Linear | nn.modules.conv._ConvNd | nn.modules.batchnorm._NormBase
        ):
            raise RequestError(f"model.weights: they are of a pruned model with a layer {name}. Check model.name.")
        outputs, inputs = changes.get("outputs"), changes.get("inputs")
        named = {"out_channels": outputs, "out_features": outputs, "num_features": outputs}
        for attribute, value in (named | {"in_channels": inputs, "in_features": inputs} | changes).items():
            if value is not None and isinstance(getattr(layer, attribute, None), int):
                setattr(layer, attribute, value)
        for tensor in (*layer.parameters(recurse=False), *layer.buffers(recurse=False)):
            if tensor.dim() > 1:
                tensor.data = tensor.data[:outputs, : inputs and inputs // getattr(layer, "groups", 1)].clone()
            elif tensor.dim():
                tensor.data = tensor.data[:outputs].clone()
