"""What a model costs to run. A multiplication and its addition are two FLOPs."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

LEAST_RUNS, SECONDS = 3, 1.0


def flops_of(model: nn.Module, example: torch.Tensor) -> int:
    """For one sample."""
    from torch.utils.flop_counter import FlopCounterMode  # slow to import, and every rank imports this file

    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(example[:1])
    return counter.get_total_flops()


def layer_costs(model: nn.Module, example: torch.Tensor) -> dict[str, tuple[float, int, int]]:
    """For each convolution and linear layer that is called: its share of the FLOPs, its outputs and its inputs."""
    found: dict[str, tuple[int, int, int]] = {}

    def note(name: str, layer: Any, given: Any, output: torch.Tensor) -> None:
        outputs, inputs = layer.weight.shape[:2]
        found[name] = 2 * output.numel() * layer.weight[0].numel(), outputs, inputs * getattr(layer, "groups", 1)

    kinds = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d
    hooks = [m.register_forward_hook(partial(note, name)) for name, m in model.named_modules() if isinstance(m, kinds)]
    total = flops_of(model, example)
    for hook in hooks:
        hook.remove()
    return {name: (flops / total, outputs, inputs) for name, (flops, outputs, inputs) in found.items()}


def milliseconds(model: Callable[[torch.Tensor], Any], example: torch.Tensor, batch: int) -> float:
    """The median for a batch, on one thread, after a pass that warms up."""
    images, threads, times = torch.randn(batch, *example.shape[1:]), torch.get_num_threads(), list[float]()
    torch.set_num_threads(1)
    with torch.no_grad():
        while len(times) <= LEAST_RUNS or sum(times[1:]) < SECONDS:
            began = time.perf_counter()
            model(images)
            times.append(time.perf_counter() - began)
    torch.set_num_threads(threads)
    return 1000 * statistics.median(times[1:])
