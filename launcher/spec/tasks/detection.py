"""The description and the options of object detection."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from launcher.errors import suggest
from launcher.spec.options.fields import (
    AnyCase,
    Conflict,
    Line,
    Pair,
    Section,
    Share,
    Span,
)
from launcher.spec.options.training import STRIDE
from launcher.spec.tasks.task_spec import CLASS_LABEL_KEYS, IMAGE_CLASSIFICATION_KEYS, TaskSpec

if TYPE_CHECKING:
    from launcher.spec.job import Job

YOLOS = ("yolov3", "yolov4")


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


class DetectionSpec(TaskSpec):
    implementation = "launcher.tasks.detection.task:Detection"
    options = DetectionOptions
    unused_keys = (*IMAGE_CLASSIFICATION_KEYS, *CLASS_LABEL_KEYS, "augment.erasing", "data.val_resize", "model.dropout")
    extra = ("pycocotools", "detection")
    root_holds = "annotations/"

    def defaults(self) -> dict[str, dict[str, Any]]:
        return {"model": {"name": "yolov3"}, "data": {"image_size": 416}, "train": {"draw": 4}}

    def conflicts(self, job: "Job") -> Iterator[Conflict]:
        if ":" not in job.model.name and job.model.name.lower() not in YOLOS:
            yield "model.name", f"is no detector. {suggest(job.model.name, YOLOS)} model.args.body names one of timm's."
        for name in ("image_size", "train_size", "grow_from", "train_sizes"):
            sides = getattr(job.data, name) or []
            if any(side % STRIDE for side in (sides if isinstance(sides, list) else [sides])):
                yield f"data.{name}", f"must be a multiple of {STRIDE}, a YOLO's coarsest stride. Take one like 416."

    def data_folders(self, job: "Job") -> list[str]:
        return ["annotations", job.task_options.train_set, job.task_options.val_set]

    def check_layout(self, job: "Job", root: Path, splits: tuple[str, ...]) -> Iterator[str]:
        for split in splits:
            for path in job.task_options.places(root, split):
                if not path.exists():
                    remedy = f"Lay the data out as COCO's, or change detection.{split}_set."
                    yield f"data.root: {path} does not exist. {remedy}"
