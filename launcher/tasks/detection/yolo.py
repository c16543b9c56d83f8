"""YOLOv3 (Redmon and Farhadi 2018) and YOLOv4 (Bochkovskiy et al. 2020), with a model of timm's as the body (backbone).

Each model returns three maps, for strides 8, 16 and 32. For each of three anchors, a map's channels hold the logits of
the centre, the size, the objectness and the classes. Checkpoints store weights under the modules' attribute names.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any

import timm
import torch
from timm.models import cspnet
from torch import nn
from torch.nn import functional

from launcher.errors import RequestError, suggest

STRIDES = (8, 16, 32)
ANCHORS_PER_CELL = 3
BOX_LOGITS = 5  # The logits of an anchor that come before its classes: x, y, width, height and objectness.
# Objectness and classes start at a probability of about 1%, or the background's loss would swamp the first steps.
INITIAL_BIAS = math.log(0.01)
DEFAULT_BODIES = {"yolov3": "darknet53", "yolov4": "cspdarknet53"}


def _conv_block(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.LeakyReLU(0.1, inplace=True))


def _conv_stack(inputs: int, width: int, count: int) -> nn.Sequential:
    """Return `count` convolution blocks that alternate between 1 x 1 to `width` channels and 3 x 3 to twice as many."""
    widths = [inputs, *(2 * width if i % 2 else width for i in range(count))]
    return nn.Sequential(*(_conv_block(*pair, kernel=3 if i % 2 else 1) for i, pair in enumerate(pairwise(widths))))


def _upsample(features: torch.Tensor) -> torch.Tensor:
    return functional.interpolate(features, scale_factor=2.0)


class TopDown(nn.Module):
    """YOLOv3's neck, which upsamples each feature map and merges it into the next finer map.

    `inputs` and `widths` are the channels of the three maps that come in and go out, from the finest.
    """

    def __init__(self, inputs: list[int], widths: list[int]) -> None:
        super().__init__()
        self.narrow = nn.ModuleList(_conv_block(coarse, fine, 1) for fine, coarse in pairwise(widths))
        # The coarsest map has no upsampled map joined to it.
        self.blend = nn.ModuleList(_conv_stack(inputs[i] + (widths[i] if i < 2 else 0), widths[i], 5) for i in range(3))

    def forward(self, maps: list[torch.Tensor]) -> list[torch.Tensor]:
        merged = [self.blend[2](maps[2])]
        for level in (1, 0):
            merged.insert(0, self.blend[level](torch.cat([_upsample(self.narrow[level](merged[0])), maps[level]], 1)))
        return merged


class PathAggregation(nn.Module):
    """YOLOv4's neck: spatial pyramid pooling, a path from the coarsest map to the finest, and a path back.

    `inputs` and `widths` are the channels of the three maps that come in and go out, from the finest.
    """

    def __init__(self, inputs: list[int], widths: list[int]) -> None:
        super().__init__()
        self.before_pools = _conv_stack(inputs[2], widths[2], 3)
        self.after_pools = _conv_stack(4 * widths[2], widths[2], 3)
        self.lateral = nn.ModuleList(_conv_block(inputs[level], widths[level], 1) for level in (0, 1))
        self.narrow = nn.ModuleList(_conv_block(coarse, fine, 1) for fine, coarse in pairwise(widths))
        self.down = nn.ModuleList(_conv_stack(2 * width, width, 5) for width in widths[:2])
        self.shrink = nn.ModuleList(_conv_block(fine, coarse, 3, 2) for fine, coarse in pairwise(widths))
        self.up = nn.ModuleList(_conv_stack(2 * width, width, 5) for width in widths[1:])

    def forward(self, maps: list[torch.Tensor]) -> list[torch.Tensor]:
        pooled = [self.before_pools(maps[2])]
        for _ in range(3):  # Pooling by 5 once, twice and three times equals the paper's pools of 5, 9 and 13.
            pooled.append(functional.max_pool2d(pooled[-1], 5, 1, 2))
        merged = [self.after_pools(torch.cat(pooled, 1))]
        for level in (1, 0):
            branches = [self.lateral[level](maps[level]), _upsample(self.narrow[level](merged[0]))]
            merged.insert(0, self.down[level](torch.cat(branches, 1)))
        for level in (0, 1):
            merged[level + 1] = self.up[level](torch.cat([self.shrink[level](merged[level]), merged[level + 1]], 1))
        return merged


class Yolo(nn.Module):
    """A body, a neck of the class `neck`, and a head for each stride. `width` scales the neck's and heads' channels."""

    def __init__(self, body: Any, neck: Callable[..., nn.Module], num_classes: int, width: float) -> None:
        super().__init__()
        widths = [_scale_channels(16 * stride, width) for stride in STRIDES]
        self.body, self.neck = body, neck(body.feature_info.channels(), widths)
        self.widen = nn.ModuleList(_conv_block(channels, 2 * channels, 3) for channels in widths)
        outputs = ANCHORS_PER_CELL * (BOX_LOGITS + num_classes)
        self.heads = nn.ModuleList(nn.Conv2d(2 * channels, outputs, 1) for channels in widths)
        for bias in (weight for weight in self.heads.parameters() if weight.dim() == 1):
            nn.init.zeros_(bias).data.view(ANCHORS_PER_CELL, -1)[:, BOX_LOGITS - 1 :] = INITIAL_BIAS

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        maps = self.neck(self.body(images))
        return tuple(head(widen(level)) for level, widen, head in zip(maps, self.widen, self.heads, strict=True))


def yolov3(num_classes: int, body: str = DEFAULT_BODIES["yolov3"], width: float = 1, depth: float = 1) -> Yolo:
    """Build YOLOv3 on timm's model `body`. `width` scales the neck and a darknet body, `depth` only a darknet body."""
    return Yolo(build_body(body, width, depth), TopDown, num_classes, width)


def yolov4(num_classes: int, body: str = DEFAULT_BODIES["yolov4"], width: float = 1, depth: float = 1) -> Yolo:
    """Build YOLOv4 on timm's model `body`. `width` scales the neck and a darknet body, `depth` only a darknet body."""
    return Yolo(build_body(body, width, depth, activation="mish"), PathAggregation, num_classes, width)


def build_body(
    name: str, width: float = 1, depth: float = 1, activation: str | None = None, pretrained: bool = False
) -> nn.Module:
    """Build timm's model `name` as a backbone that returns feature maps at strides 8, 16 and 32.

    `width` scales the channels, `depth` scales the number of blocks, and `activation` replaces the activation. They
    apply only to the darknets and the other models of timm's `cspnet`. Any other body stays as it was published.
    """
    for key, factor in (("width", width), ("depth", depth)):
        if not isinstance(factor, int | float) or not 0 < factor <= 4:
            raise RequestError(f"model.args.{key} is {factor!r}. Give a factor above 0 and up to 4, such as 0.25.")
    name = str(name).removeprefix("timm/")
    if not timm.is_model(name):
        raise RequestError(f"model.args.body: timm has no model {name}. {suggest(name, timm.list_models())}")
    changes: dict[str, Any] = {}
    if config := cspnet.model_cfgs.get(name.partition(".")[0]):
        if pretrained and (width, depth) != (1, 1):
            raise RequestError(f"model.weights: a scaled {name} has no published weights. Set width and depth to 1.")
        stage_channels = tuple(_scale_channels(channels, width) for channels in config.stages.out_chs)
        stage_blocks = tuple(max(1, round(blocks * depth)) for blocks in config.stages.depth)
        stem = config.stem.out_chs
        stem = _scale_channels(stem, width) if isinstance(stem, int) else tuple(_scale_channels(c, width) for c in stem)
        changes = {"stem": replace(config.stem, out_chs=stem), "act_layer": activation or config.act_layer}
        changes["stages"] = replace(config.stages, out_chs=stage_channels, depth=stage_blocks)
    try:
        body: Any = timm.create_model(name, pretrained, features_only=True, out_indices=(-3, -2, -1), **changes)
    except (RuntimeError, IndexError, AssertionError):
        if pretrained:  # The download may have failed, which the caller reports.
            raise
        body = None
    if body is None or tuple(body.feature_info.reduction()) != STRIDES or getattr(body, "output_fmt", "NCHW") != "NCHW":
        raise RequestError(f"model.args.body: {name} has no feature maps at strides 8, 16 and 32. Choose a ConvNet.")
    return body


def _scale_channels(channels: int, width: float) -> int:
    """Return `channels` times `width`, rounded to a positive multiple of 8."""
    return max(8, round(channels * width / 8) * 8)
