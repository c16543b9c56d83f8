"""Channels that must be pruned together, and what pruning them would save."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from launcher.errors import RequestError
from launcher.spec.options.compression import Compress

ROUND_TO, ROUND_FROM = 8, 64  # kernels work on channels in eights


class Rows(NamedTuple):
    """A group's place in the first dimension of a tensor: filters, biases, or a batch norm's values."""

    tensor: str
    offset: int


class Reader(NamedTuple):
    """A group's place among the inputs of a layer."""

    layer: str
    offset: int
    repeat: int  # inputs for each channel, after a flatten
    groups: int  # of the convolution


@dataclass
class Group:
    """The outputs of one layer, or of several that are added."""

    size: int
    layers: list[str] = field(default_factory=list)
    rows: list[Rows] = field(default_factory=list)
    readers: list[Reader] = field(default_factory=list)
    blocks: int = 1  # equal parts that must stay equal, for grouped convolutions
    whole: str | None = None  # why it cannot be pruned


@dataclass(frozen=True)
class Channels:
    groups: list[Group]  # those that can be pruned
    left_whole: dict[str, str]  # a layer, and why
    norm_after: dict[str, str]  # a layer, and the batch norm that alone takes its output
    costs: dict[str, tuple[float, int, int]]  # a layer's share of the FLOPs, its outputs and its inputs

    def flops_left(self, kept: Sequence[int]) -> float:
        """As a fraction, if each group keeps so many channels."""
        sides = {layer: [outputs, inputs] for layer, (_, outputs, inputs) in self.costs.items()}
        for group, count in zip(self.groups, kept, strict=True):
            for layer in (rows.tensor.removesuffix(".weight") for rows in group.rows):
                sides.get(layer, [0])[0] -= group.size - count
            for reader in group.readers:
                sides.get(reader.layer, [0, 0])[1] -= (group.size - count) * reader.repeat
        return 1 - sum(
            share * (1 - sides[layer][0] * sides[layer][1] / (outputs * inputs))
            for layer, (share, outputs, inputs) in self.costs.items()
        )

    def without_residuals(self) -> "Channels":
        shared = {layer: "compress.residuals is false" for g in self.groups if g.layers[1:] for layer in g.layers}
        return replace(self, groups=[g for g in self.groups if not g.layers[1:]], left_whole=self.left_whole | shared)

    def check_within_reach(self, options: Compress) -> None:
        least = self.flops_left([group.blocks for group in self.groups])
        if not self.groups or least > (options.keep_flops or 1):
            remedy = "Raise compress.keep_flops." if self.groups else "Quantize it instead."
            raise RequestError(f"compress: {least:.0%} of this model's FLOPs cannot be pruned. {remedy}")

    def evenly_narrowed(self, options: Compress) -> list[int]:
        """How many channels each group keeps: about the same part of each."""

        def kept(width: float, rounded: bool) -> list[int]:
            steps = [ROUND_TO if rounded and g.blocks == 1 and g.size >= ROUND_FROM else g.blocks for g in self.groups]
            wanted = (step * max(1, round(width * g.size / step)) for g, step in zip(self.groups, steps, strict=True))
            return [min(group.size, count) for group, count in zip(self.groups, wanted, strict=True)]

        if options.keep_flops is None:
            return kept(options.keep_width or 1, rounded=False)
        tries = (kept(width / 500, rounded) for rounded in (True, False) for width in range(500, -1, -1))
        return next(counts for counts in tries if self.flops_left(counts) <= options.keep_flops)
