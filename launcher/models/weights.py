"""Putting initial weights into a model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from launcher.errors import RequestError


def load_weights(model: nn.Module, weights: Mapping[str, Any], source: str, outputs: int) -> list[str]:
    """Every tensor must fit, but for a head with another number of `outputs`. Returns that head's tensors' names."""
    own = model.state_dict()
    reshaped = [
        name
        for name, v in own.items()
        if torch.is_tensor(v) and getattr(weights.get(name), "shape", v.shape) != v.shape
    ]
    head = [name for name in reshaped if own[name].shape == (outputs, *weights[name].shape[1:])]
    misfits = {
        "missing": [name for name in own if name not in weights and not name.endswith("num_batches_tracked")],
        "unexpected": [name for name in weights if name not in own],
        "of another shape": [name for name in reshaped if name not in head],
    }
    if found := [f"{len(names)} {kind}, such as {names[0]}" for kind, names in misfits.items() if names]:
        raise RequestError(f"model.weights: the tensors of {source} do not fit: {'; '.join(found)}. Check model.name.")
    model.load_state_dict({name: value for name, value in weights.items() if name not in head}, strict=False)
    return head
