"""Groups of channels that must be pruned together, and the FLOPs that pruning them would save."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from launcher.errors import RequestError
from launcher.spec.options.compression import Compress

# Kernels work on eight channels at a time, so groups of 64 or more channels are pruned to a multiple of 8.
SIZE_MULTIPLE, MIN_ROUNDED_SIZE = 8, 64


class TensorRows(NamedTuple):
    """Where a group's channels start in the first dimension of a tensor of filters, biases or batch-norm values."""

    tensor: str  # The key in the state dict.
    offset: int


class Consumer(NamedTuple):
    """A layer that takes a group's channels as input, and where they start among its inputs."""

    layer: str
    offset: int
    repeat: int  # The layer's inputs for each channel, which exceed 1 after a flatten.
    conv_groups: int


@dataclass
class ChannelGroup:
    """The output channels of one layer, or of several layers whose outputs are added and so are pruned together."""

    size: int
    layers: list[str] = field(default_factory=list)  # The layers that produce the channels.
    rows: list[TensorRows] = field(default_factory=list)
    consumers: list[Consumer] = field(default_factory=list)
    blocks: int = 1  # For grouped convolutions, this many equal parts must each keep the same number of channels.
    why_whole: str | None = None  # Why the group cannot be pruned, or None if it can.


@dataclass(frozen=True)
class Channels:
    """What tracing found out about a model's channels. Each dict is keyed by a layer's name."""

    groups: list[ChannelGroup]  # Only the groups that can be pruned.
    left_whole: dict[str, str]  # Why the layer cannot be pruned.
    norm_after: dict[str, str]  # The batch norm that is the only user of the layer's output.
    costs: dict[str, tuple[float, int, int]]  # The layer's share of the FLOPs, output channels and input channels.

    def flops_left(self, kept_counts: Sequence[int]) -> float:
        """Return the fraction of the model's FLOPs that remains if each group keeps the given number of channels."""
        widths = {layer: [outputs, inputs] for layer, (_, outputs, inputs) in self.costs.items()}
        for group, count in zip(self.groups, kept_counts, strict=True):
            # The defaults absorb tensors and layers that have no recorded cost, such as batch norms.
            for layer in (rows.tensor.removesuffix(".weight") for rows in group.rows):
                widths.get(layer, [0])[0] -= group.size - count
            for consumer in group.consumers:
                widths.get(consumer.layer, [0, 0])[1] -= (group.size - count) * consumer.repeat
        return 1 - sum(
            share * (1 - widths[layer][0] * widths[layer][1] / (outputs * inputs))
            for layer, (share, outputs, inputs) in self.costs.items()
        )

    def without_residuals(self) -> "Channels":
        """Return a copy in which the groups that several layers produce, as in a residual sum, are not pruned."""
        shared = {layer: "compress.residuals is false" for g in self.groups if g.layers[1:] for layer in g.layers}
        return replace(self, groups=[g for g in self.groups if not g.layers[1:]], left_whole=self.left_whole | shared)

    def check_flops_target(self, options: Compress) -> None:
        """Raise RequestError if nothing can be pruned, or if even the most pruning leaves more than `keep_flops`."""
        min_flops = self.flops_left([group.blocks for group in self.groups])
        if not self.groups or min_flops > (options.keep_flops or 1):
            remedy = "Raise compress.keep_flops." if self.groups else "Quantize it instead."
            raise RequestError(f"compress: {min_flops:.0%} of this model's FLOPs cannot be pruned. {remedy}")

    def uniform_kept_counts(self, options: Compress) -> list[int]:
        """Return how many channels each group keeps if all keep about the same fraction.

        The fraction is `keep_width`, or else the largest that meets `keep_flops`, with rounded sizes if any do.
        """

        def kept_count(group: ChannelGroup, fraction: float, rounded: bool) -> int:
            can_round = rounded and group.blocks == 1 and group.size >= MIN_ROUNDED_SIZE
            multiple = SIZE_MULTIPLE if can_round else group.blocks
            return min(group.size, multiple * max(1, round(fraction * group.size / multiple)))

        if options.keep_flops is None:
            return [kept_count(group, options.keep_width or 1, rounded=False) for group in self.groups]
        trials = ((step / 500, rounded) for rounded in (True, False) for step in range(500, -1, -1))
        candidates = ([kept_count(group, fraction, rounded) for group in self.groups] for fraction, rounded in trials)
        return next(counts for counts in candidates if self.flops_left(counts) <= options.keep_flops)
