"""What a model costs to run, in FLOPs and in time. A multiplication and its addition count as two FLOPs."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

MIN_TIMED_RUNS, MIN_TIMED_SECONDS = 3, 1.0


def count_flops(model: nn.Module, example: torch.Tensor) -> int:
    """Return the FLOPs of a forward pass on the first sample of the batch `example`."""
    from torch.utils.flop_counter import FlopCounterMode  # It is slow to import, and every rank imports this file.

    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(example[:1])
    return counter.get_total_flops()


def layer_costs(model: nn.Module, example: torch.Tensor) -> dict[str, tuple[float, int, int]]:
    """Return (share of the FLOPs, output channels, input channels) for each convolution and linear layer that runs."""
    costs: dict[str, tuple[int, int, int]] = {}

    def record(name: str, layer: Any, args: Any, output: torch.Tensor) -> None:
        outputs, inputs = layer.weight.shape[:2]
        costs[name] = 2 * output.numel() * layer.weight[0].numel(), outputs, inputs * getattr(layer, "groups", 1)

    kinds = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d
    layers = {name: module for name, module in model.named_modules() if isinstance(module, kinds)}
    hooks = [layer.register_forward_hook(partial(record, name)) for name, layer in layers.items()]
    total = count_flops(model, example)
    for hook in hooks:
        hook.remove()
    return {name: (flops / total, outputs, inputs) for name, (flops, outputs, inputs) in costs.items()}


def median_latency_ms(model: Callable[[torch.Tensor], Any], example: torch.Tensor, batch: int) -> float:
    """Return the median milliseconds of a forward pass on `batch` random samples shaped like those of `example`.

    It is timed on one thread, after one warm-up pass.
    """
    images, threads = torch.randn(batch, *example.shape[1:]), torch.get_num_threads()
    times: list[float] = []
    torch.set_num_threads(1)
    with torch.no_grad():
        while len(times) <= MIN_TIMED_RUNS or sum(times[1:]) < MIN_TIMED_SECONDS:
            start = time.perf_counter()
            model(images)
            times.append(time.perf_counter() - start)
    torch.set_num_threads(threads)
    return 1000 * statistics.median(times[1:])
