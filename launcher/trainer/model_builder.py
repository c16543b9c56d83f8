"""A checkpoint's model by itself: on the CPU, in fp32, with no data and no other ranks."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from launcher.models.pruned_widths import Widths, narrow
from launcher.models.weights import load_weights
from launcher.spec.options.training import Model
from launcher.tasks.task import Task
from launcher.trainer import rewrites


@dataclass(frozen=True)
class ModelBuilder:
    task: Task
    options: Model
    widths: Widths
    channels_last: bool = True

    def plain(self, weights: Mapping[str, Any] | None = None) -> nn.Module:
        with torch.random.fork_rng(devices=[]):
            narrow(model := self.task.model(), self.widths)
        model = rewrites.for_inference(model, self.options)
        if weights is not None:
            load_weights(model, rewrites.without_int8_ranges(weights), Model(), self.task.outputs, print)
        return model.eval()

    def finished(self, weights: Mapping[str, Any]) -> nn.Module:
        """In int8, if the weights were trained for it."""
        model = self.plain(weights)
        if layers := rewrites.quantized_layers(weights):
            from launcher.compress import channel_tracer, int8

            norm_after = channel_tracer.trace_channels(model, self.task.example_input()).norm_after
            rewrites.add_fake_quantization(model.eval(), layers)
            load_weights(model, weights, Model(), self.task.outputs, print)
            int8.convert(model, norm_after, self.channels_last)
        return model.eval()

    def program(self, model: nn.Module) -> bytes:
        """The content of a .pt2 file, for any batch size."""
        example = self.task.example_input()
        free = dict.fromkeys([0, *range(2, example.dim())] if self.task.any_size else [0], torch.export.Dim.AUTO)
        program = torch.export.export(self.task.deployed(model).eval(), (example,), dynamic_shapes=[free])
        torch.export.save(program, content := io.BytesIO())
        return content.getvalue()
