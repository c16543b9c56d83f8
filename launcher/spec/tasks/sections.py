"""The options that only one task has, and the defaults that differ by task."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from launcher.errors import suggest
from launcher.spec.options.fields import (
    AnyCase,
    Count,
    Line,
    Location,
    OneOrMany,
    Positive,
    Section,
    Share,
    Whole,
    from_text,
)

BUILT_IN = ("classification", "video", "detection", "segmentation")
OWN = re.compile(r"\w+(\.\w+)*:\w+")
# The module that a task imports, and the extra that installs it.
EXTRAS = {"video": ("av", "video"), "detection": ("pycocotools", "detection")}
YOLOS = ("yolov3", "yolov4")

DEFAULTS: dict[str, dict[str, dict[str, Any]]] = {
    "video": {
        "model": {"name": "r2plus1d_18"},
        "data": {"image_size": 112, "mean": [0.43216, 0.394666, 0.37645], "std": [0.22803, 0.22145, 0.216989]},
    },
    "detection": {"model": {"name": "yolov3"}, "data": {"image_size": 416}},
    "segmentation": {"model": {"name": "deeplabv3_resnet50"}, "data": {"image_size": 480}},
}


def _task_name(text: str) -> str:
    if text.lower() in BUILT_IN:
        return text.lower()
    if not OWN.fullmatch(text):
        raise ValueError(f"is {text!r}. {suggest(text, BUILT_IN)} Your own is written package.module:name.")
    return text


def _rising(pair: list[float]) -> list[float]:
    if pair[0] > pair[1]:
        raise ValueError("ends before it starts. Give the smaller number first.")
    return pair


TaskName = Annotated[str, from_text(_task_name)]
Pair = Annotated[list[Positive], Field(min_length=2, max_length=2)]
Span = Annotated[Pair, AfterValidator(_rising)]


class VideoOptions(Section):
    frames: Count = 16
    """In a clip."""
    frame_rate: Positive = 15
    """A clip's frames a second, whatever the video's."""
    train_clips: Count = 5
    """Random clips of each video in an epoch."""
    val_clips: Count = 5
    """Evenly spaced clips of each video in a validation."""
    mirror: Share = 0.5
    """The chance that a training clip is mirrored."""
    keep_aspect: bool = False
    """Scale the short side to `data.val_resize`. Otherwise that is the height, and frames are stretched to 4:3."""
    index_dir: Location | None = None
    """Where the videos' lengths are cached. Default: `.video-index` in `runs_dir`."""


class DetectionOptions(Section):
    train_set: Line = "train2017"
    """The folder of training images. Their boxes are in `annotations/instances_NAME.json`."""
    val_set: Line = "val2017"
    """The same, for validation."""
    zoom: Span = [0.5, 1.5]
    """A training image's long side is drawn from this range, as a multiple of the input's."""
    stretch: Annotated[float, Field(ge=0, lt=1)] = 0.3
    """Its proportions change by up to this fraction."""
    mirror: Share = 0.5
    """The chance that it is mirrored."""
    mosaic: Share = 0
    """The chance that four images share one input."""
    anchors: Annotated[list[Pair], Field(min_length=9, max_length=9)] | None = None
    """Nine of `[width, height]` in pixels, three for each stride from the finest. Default: the model's published."""
    box_loss: Annotated[Literal["offsets", "giou"], AnyCase] | None = None
    """`offsets` or `giou`. Default: `giou` for YOLOv4, else `offsets`."""
    ignore_iou: Share = 0.7
    """A prediction that overlaps a true box by this much is not punished as background."""
    min_score: Share = 0.001
    """Detections under this score are dropped."""
    nms_iou: Share = 0.6
    """Of two detections of a class that overlap by more, the weaker is dropped."""

    def places(self, root: Path, split: str) -> tuple[Path, Path]:
        """A split's images and its annotations."""
        name = self.train_set if split == "train" else self.val_set
        return root / name, root / "annotations" / f"instances_{name}.json"


class SegmentationOptions(Section):
    num_classes: Annotated[int, Field(ge=2, le=256)] | None = None
    """Labels run from 0 to one less. Default: the lines of `data.classes`, else as the training masks have them."""
    ignore: Annotated[list[Whole], OneOrMany] = [255]
    """Labels that are neither learned nor scored."""
    zoom: Span = [0.5, 2.0]
    """A training image is scaled by a factor from this range, and then cropped."""
    mirror: Share = 0.5
    """The chance that it is mirrored."""
    scales: Annotated[list[Positive], OneOrMany, Field(min_length=1)] = [1.0]
    """Validation sums the class probabilities over these scales."""
    flip: bool = False
    """And over each one's mirror image."""
    windows: bool = True
    """It covers an image with windows of `data.image_size`. Otherwise the model sees it whole."""
    overlap: Annotated[float, Field(ge=0, le=0.9)] = 0.33
    """The least part of a window that the next one shares."""


def with_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """A job before validation, with its task's defaults for what it leaves out."""
    task = str(given.get("task"))
    defaults = {"model": {"name": task}} if OWN.fullmatch(task) else DEFAULTS.get(task.lower())
    for section, options in (defaults | {"train": {"draw": 4}}).items() if defaults else ():
        if isinstance(own := given.get(section) or {}, dict):
            given = given | {section: own | {name: v for name, v in options.items() if own.get(name) is None}}
    return given


def needs_extra(task: str) -> str:
    module, extra = EXTRAS[task]
    return f'task: {task} needs {module}, from the extra `{extra}`. In the project\'s folder: pip install ".[{extra}]".'
