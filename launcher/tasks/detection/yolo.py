"""YOLOv3 (Redmon and Farhadi 2018) and YOLOv4 (Bochkovskiy et al. 2020), on any body of timm's.

Each returns three maps, for strides 8, 16 and 32. Their channels are, for each of three anchors: the centre, the size,
the objectness and the classes, all as logits.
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
ANCHORS_PER_CELL, BEFORE_CLASSES = 3, 5
RARE = math.log(0.01)  # the heads' first guess, or the background's loss would swamp the first steps
BODIES = {"yolov3": "darknet53", "yolov4": "cspdarknet53"}


def _unit(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.LeakyReLU(0.1, inplace=True))


def _units(inputs: int, width: int, count: int) -> nn.Sequential:
    """By turns 1 x 1 to `width`, and 3 x 3 to twice that."""
    widths = [inputs, *(width * (1 + number % 2) for number in range(count))]
    return nn.Sequential(*(_unit(*pair, 1 + number % 2 * 2) for number, pair in enumerate(pairwise(widths))))


def _doubled(maps: torch.Tensor) -> torch.Tensor:
    return functional.interpolate(maps, scale_factor=2.0)


class TopDown(nn.Module):
    """YOLOv3's neck."""

    def __init__(self, inputs: list[int], widths: list[int]) -> None:
        super().__init__()
        self.narrow = nn.ModuleList(_unit(above, own, 1) for own, above in pairwise(widths))
        self.blend = nn.ModuleList(_units(inputs[i] + widths[i] * (i < 2), widths[i], 5) for i in range(3))

    def forward(self, maps: list[torch.Tensor]) -> list[torch.Tensor]:
        blended = [self.blend[2](maps[2])]
        for level in (1, 0):
            blended.insert(0, self.blend[level](torch.cat([_doubled(self.narrow[level](blended[0])), maps[level]], 1)))
        return blended


class PathAggregation(nn.Module):
    """YOLOv4's: pyramid pooling, a path down, and a path back up."""

    def __init__(self, inputs: list[int], widths: list[int]) -> None:
        super().__init__()
        self.before_pools, self.after_pools = _units(inputs[2], widths[2], 3), _units(4 * widths[2], widths[2], 3)
        self.lateral = nn.ModuleList(_unit(inputs[level], widths[level], 1) for level in (0, 1))
        self.narrow = nn.ModuleList(_unit(above, own, 1) for own, above in pairwise(widths))
        self.down = nn.ModuleList(_units(2 * width, width, 5) for width in widths[:2])
        self.shrink = nn.ModuleList(_unit(below, own, 3, 2) for below, own in pairwise(widths))
        self.up = nn.ModuleList(_units(2 * width, width, 5) for width in widths[1:])

    def forward(self, maps: list[torch.Tensor]) -> list[torch.Tensor]:
        pooled = [self.before_pools(maps[2])]
        for _ in range(3):  # 5 twice is 9, and three times is 13
            pooled.append(functional.max_pool2d(pooled[-1], 5, 1, 2))
        blended = [self.after_pools(torch.cat(pooled, 1))]
        for level in (1, 0):
            both = [self.lateral[level](maps[level]), _doubled(self.narrow[level](blended[0]))]
            blended.insert(0, self.down[level](torch.cat(both, 1)))
        for level in (0, 1):
            blended[level + 1] = self.up[level](torch.cat([self.shrink[level](blended[level]), blended[level + 1]], 1))
        return blended


class Yolo(nn.Module):
    def __init__(self, body: Any, neck: Callable[..., nn.Module], num_classes: int, width: float) -> None:
        super().__init__()
        widths = [_narrowed(16 * stride, width) for stride in STRIDES]
        self.body, self.neck = body, neck(body.feature_info.channels(), widths)
        self.widen = nn.ModuleList(_unit(own, 2 * own, 3) for own in widths)
        outputs = ANCHORS_PER_CELL * (BEFORE_CLASSES + num_classes)
        self.heads = nn.ModuleList(nn.Conv2d(2 * own, outputs, 1) for own in widths)
        for bias in (weight for weight in self.heads.parameters() if weight.dim() == 1):
            nn.init.zeros_(bias).data.view(ANCHORS_PER_CELL, -1)[:, BEFORE_CLASSES - 1 :] = RARE

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        blended = self.neck(self.body(images))
        return tuple(head(widen(maps)) for maps, widen, head in zip(blended, self.widen, self.heads, strict=True))


def yolov3(num_classes: int, body: str = BODIES["yolov3"], width: float = 1, depth: float = 1) -> Yolo:
    return Yolo(build_body(body, width, depth), TopDown, num_classes, width)


def yolov4(num_classes: int, body: str = BODIES["yolov4"], width: float = 1, depth: float = 1) -> Yolo:
    return Yolo(build_body(body, width, depth, activation="mish"), PathAggregation, num_classes, width)


def build_body(
    name: str, width: float = 1, depth: float = 1, activation: str | None = None, pretrained: bool = False
) -> nn.Module:
    """`width`, `depth` and `activation` change only a darknet or its kin. Any other body stays as it was published."""
    for key, factor in (("width", width), ("depth", depth)):
        if not isinstance(factor, int | float) or not 0 < factor <= 4:
            raise RequestError(f"model.args.{key} is {factor!r}. Give a factor above 0 and up to 4, such as 0.25.")
    name = str(name).removeprefix("timm/")
    if not timm.is_model(name):
        raise RequestError(f"model.args.body: timm has no model {name}. {suggest(name, timm.list_models())}")
    changes: dict[str, Any] = {}
    if plan := cspnet.model_cfgs.get(name.partition(".")[0]):
        if pretrained and (width, depth) != (1, 1):
            raise RequestError(f"model.weights: no narrowed {name} is published. Remove it, or width and depth.")
        stages = {
            "out_chs": tuple(_narrowed(channels, width) for channels in plan.stages.out_chs),
            "depth": tuple(max(1, round(blocks * depth)) for blocks in plan.stages.depth),
        }
        stem = plan.stem.out_chs
        narrow = _narrowed(stem, width) if isinstance(stem, int) else tuple(_narrowed(own, width) for own in stem)
        changes = {"stem": replace(plan.stem, out_chs=narrow), "stages": replace(plan.stages, **stages)}
        changes |= {"act_layer": activation or plan.act_layer}
    try:
        body: Any = timm.create_model(name, pretrained, features_only=True, out_indices=(-3, -2, -1), **changes)
    except (RuntimeError, IndexError, AssertionError):
        if pretrained:
            raise
        body = None
    if body is None or tuple(body.feature_info.reduction()) != STRIDES or getattr(body, "output_fmt", "NCHW") != "NCHW":
        raise RequestError(f"model.args.body: {name} has no maps at strides 8, 16 and 32. Take a convolutional one.")
    return body


def _narrowed(channels: int, width: float) -> int:
    return max(8, round(channels * width / 8) * 8)
