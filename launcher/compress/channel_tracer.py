"""Following channels through a model's graph.

Only operations that are known to treat each channel alone, and alike, are followed. Any other leaves its inputs whole.
torch-pruning assumes the opposite of an operation that it does not know, and a trim would then not be lossless.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from launcher.compress.channels import Channels, Group, Reader, Rows
from launcher.compress.costs import layer_costs
from launcher.errors import RequestError

CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
BY_ELEMENT = {
    *("relu", "relu6", "leaky_relu", "hardtanh", "hardswish", "hardsigmoid", "elu", "selu", "gelu", "silu", "mish"),
    *("sigmoid", "tanh", "softplus", "add", "sub", "mul", "div", "clamp", "neg", "abs"),
    *("dropout", "feature_dropout", "clone", "contiguous", "to", "detach", "alias"),
}
BY_PLANE = ("max_pool", "avg_pool", "adaptive_avg_pool", "upsample_")
READ_NO_VALUES = ("new_empty", "new_zeros", "new_ones", "_assert_tensor_metadata")


class Span(NamedTuple):
    group: int
    repeat: int = 1


Layout = list[Span]  # of a tensor's second dimension


def trace_channels(model: nn.Module, example: torch.Tensor) -> Channels:
    """In training mode, in which side heads run too."""
    costs = layer_costs(model.eval(), example)
    try:
        program = torch.export.export(model.train(), (example,))
    except Exception as error:
        said = str(error).strip().partition("\n")[0]
        raise RequestError(
            f"compress: torch.export cannot follow this model ({said}). Change that part of it."
        ) from None
    tracer = _Tracer(model, program.graph_signature)
    for node in program.graph.nodes:
        tracer.follow(node)
    groups = [group for number, group in enumerate(tracer.groups) if tracer.root(number) == number and group.layers]
    whole = {layer: group.whole for group in groups if group.whole for layer in group.layers}
    pruned = [group for group in groups if not group.whole and group.size > group.blocks]
    known = {rows.tensor for group in pruned for rows in group.rows}
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear | nn.modules.conv._ConvNd) and f"{name}.weight" not in known:
            whole.setdefault(name, "its channels cannot be taken apart")
    return Channels(pruned, whole, tracer.norm_after, costs)


def _shape(node: Any) -> tuple[int, ...]:
    return tuple(getattr(node.meta.get("val"), "shape", ()))


class _Tracer:
    def __init__(self, model: nn.Module, signature: Any) -> None:
        self._model, self._names = model, signature.inputs_to_parameters | signature.inputs_to_buffers
        self._layouts: dict[fx.Node, Layout] = {}
        self._layer_of: dict[fx.Node, str] = {}
        self._joined: dict[int, int] = {}
        self.groups: list[Group] = []
        self.norm_after: dict[str, str] = {}

    def root(self, number: int) -> int:
        while number in self._joined:
            number = self._joined[number]
        return number

    def follow(self, node: Any) -> None:
        name = getattr(node.target, "__name__", str(node.target)).partition(".")[0].removesuffix("_")
        if name in READ_NO_VALUES:
            return
        if node.op == "call_function" and len(_shape(node)) >= 2 and (layout := self._through(name, node)):
            self._layouts[node] = layout
            return
        for given in node.all_input_nodes:
            self._leave_whole(given, "it is an output of the model" if node.op == "output" else f"it reaches {name}")

    def _through(self, name: str, node: Any) -> Layout | None:
        first, *rest = node.args or [None]
        if name in BY_ELEMENT:
            return self._combined(node)
        if name in ("cat", "concat"):
            along = (rest[0] if rest else node.kwargs.get("dim", 0)) % len(_shape(node))
            return [span for part in first for span in self._layout(part)] if along == 1 else None
        if not isinstance(first, fx.Node) or len(before := _shape(first)) < 2:
            return None
        if name in CONVOLUTIONS or (name == "linear" and len(before) == 2):
            return self._layer(node)
        if name == "batch_norm":
            return self._norm(node)
        after, layout = _shape(node), self._layout(first)
        if name == "flatten" or (name in ("view", "reshape") and rest[0][1] == -1):  # a number would be written out
            flat = after[0] == before[0] and math.prod(after[2:]) == 1
            return [Span(span.group, span.repeat * math.prod(before[2:])) for span in layout] if flat else None
        if name in ("mean", "amax", "sum"):
            keeps = bool(rest) and bool(rest[0]) and all(dim % len(before) >= 2 for dim in rest[0])
        elif name == "pad":
            keeps = len(rest[0]) <= 2 * (len(before) - 2)
        else:
            keeps = name.startswith(BY_PLANE) and f"{len(before) - 2}d" in name
        return layout if keeps else None

    def _layout(self, node: Any) -> Layout:
        if node not in self._layouts:
            self._layouts[node] = self._new(
                Group(_shape(node)[1], whole="it is added to channels that cannot be pruned")
            )
        return self._layouts[node]

    def _new(self, group: Group) -> Layout:
        self.groups.append(group)
        return [Span(len(self.groups) - 1)]

    def _places(self, layout: Layout) -> list[tuple[Group, int, int]]:
        """Each group, its offset and its repeat."""
        places, offset = [], 0
        for span in layout:
            places.append((group := self.groups[self.root(span.group)], offset, span.repeat))
            offset += group.size * span.repeat
        return places

    def _leave_whole(self, node: fx.Node, why: str) -> None:
        for group, _, _ in self._places(self._layouts.get(node, [])):
            group.whole = group.whole or why

    def _owner(self, nodes: list[Any], kinds: Any) -> tuple[str, Any, list[str]] | None:
        """The layer whose tensors these are, if it is of these kinds and nothing else uses them."""
        given = [node for node in nodes if node is not None]
        if not given or any(node.name not in self._names or len(node.users) > 1 for node in given):
            return None
        tensors = [self._names[node.name] for node in given]
        name, *others = {tensor.rpartition(".")[0] for tensor in tensors}
        module = self._model.get_submodule(name)
        return (name, module, tensors) if not others and isinstance(module, kinds) else None

    def _layer(self, node: Any) -> Layout | None:
        if not (owner := self._owner(node.args[1:3], (nn.Linear, nn.modules.conv._ConvNd))):
            return None
        (name, module, tensors), layout = owner, self._layout(node.args[0])
        self._layer_of[node], groups, places = name, getattr(module, "groups", 1), self._places(layout)
        if 1 < groups == module.in_channels == module.out_channels:  # depthwise: each channel stays itself
            self._own_rows(layout, tensors)
            return layout
        if groups > 1 and len(places) > 1:
            self._leave_whole(node.args[0], "it is joined to others before a grouped convolution")
        for group, offset, repeat in places:
            group.readers.append(Reader(name, offset, repeat, groups))
            group.blocks = math.lcm(group.blocks, groups)
        return self._new(Group(_shape(node)[1], [name], [Rows(tensor, 0) for tensor in tensors], blocks=groups))

    def _norm(self, node: Any) -> Layout | None:
        source, layout = node.args[0], self._layout(node.args[0])
        owner = self._owner(node.args[1:5], nn.modules.batchnorm._BatchNorm)
        if not owner or any(span.repeat > 1 for span in layout):
            return None
        if source in self._layer_of and len(source.users) == 1 and len(owner[2]) == 4:
            self.norm_after[self._layer_of[source]] = owner[0]
        self._own_rows(layout, owner[2])
        return layout

    def _own_rows(self, layout: Layout, tensors: list[str]) -> None:
        for group, offset, _ in self._places(layout):
            group.rows += [Rows(tensor, offset) for tensor in tensors]

    def _combined(self, node: Any) -> Layout | None:
        """Whatever has the result's channels is joined. What is broadcast over them does not matter."""
        shape, layouts = _shape(node), []
        for given in node.all_input_nodes:
            aligned = (1,) * (len(shape) - len(own := _shape(given))) + own
            if aligned[1] > 1 and len(own) < len(shape):
                return None
            if aligned[1] > 1:
                layouts.append(self._layout(given))
            else:
                self._leave_whole(given, "it has one channel")
        if len({tuple((g.size, repeat) for g, _, repeat in self._places(layout)) for layout in layouts}) != 1:
            return None
        for spans in zip(*layouts, strict=True):
            for span in spans[1:]:
                self._join(*sorted((self.root(spans[0].group), self.root(span.group))))
        return layouts[0]

    def _join(self, first: int, second: int) -> None:
        if first != second:
            self._joined[second], kept, gone = first, self.groups[first], self.groups[second]
            kept.layers, kept.rows = kept.layers + gone.layers, kept.rows + gone.rows
            kept.readers, kept.whole = kept.readers + gone.readers, kept.whole or gone.whole
            kept.blocks = math.lcm(kept.blocks, gone.blocks)
