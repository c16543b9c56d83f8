"""The options of object detection, and what validating and submitting a job must know about that task."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from launcher.errors import suggest
from launcher.spec.options.fields import AnyCase, BelowOne, Conflict, Fraction, Line, Pair, Range, Section
from launcher.spec.options.training import STRIDE
from launcher.spec.tasks.task_spec import CLASS_LABEL_KEYS, IMAGE_CLASSIFICATION_KEYS, TaskSpec

if TYPE_CHECKING:
    from launcher.spec.job import Job

YOLO_NAMES = ("yolov3", "yolov4")


class DetectionOptions(Section):
    """The `detection` section of a job."""

    train_set: Line = "train2017"
    """The name of the folder of training images in `data.root`. The boxes are in `annotations/instances_NAME.json`."""
    val_set: Line = "val2017"
    """The name of the folder of validation images in `data.root`. The boxes are in `annotations/instances_NAME.json`.
    """
    zoom: Range = [0.5, 1.5]
    """The range from which the long side of a training image is drawn, as a multiple of the side of the model's input.
    """
    stretch: BelowOne = 0.3
    """The largest random change in a training image's aspect ratio, which is multiplied or divided by up to 1 +
    `stretch`."""
    mirror: Fraction = 0.5
    """The probability that a training image is mirrored left to right."""
    mosaic: Fraction = 0
    """The probability that a training sample is a mosaic of four images."""
    anchors: Annotated[list[Pair], Field(min_length=9, max_length=9)] | None = None
    """The nine anchor boxes, each as `[width, height]` in pixels: three for each stride, starting with the finest.
    Default: the anchors that were published with the model."""
    box_loss: Annotated[Literal["offsets", "giou"], AnyCase] | None = None
    """The loss on the boxes' coordinates: `offsets` (YOLOv3's loss on centre and size) or `giou` (generalised IoU).
    Default: `giou` for YOLOv4, and otherwise `offsets`."""
    ignore_iou: Fraction = 0.7
    """The IoU with a true box above which the loss does not penalise a predicted box as background."""
    min_score: Fraction = 0.001
    """The lowest score, from 0 to 1, that a detection needs in order to be kept in validation."""
    nms_iou: Fraction = 0.6
    """The IoU threshold of non-maximum suppression. Of two detections of one class that overlap by more than this, the
    one with the lower score is dropped."""

    def split_paths(self, root: Path, split: str) -> tuple[Path, Path]:
        """Return the folder of images and the annotation file of `split`, which is "train" or "val"."""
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
        if ":" not in job.model.name and job.model.name.lower() not in YOLO_NAMES:
            remedy = f"{suggest(job.model.name, YOLO_NAMES)} To use a timm model as the backbone, set model.args.body."
            yield "model.name", f"is not a detection model. {remedy}"
        for name in ("image_size", "train_size", "grow_from", "train_sizes"):
            sides = getattr(job.data, name) or []
            if any(side % STRIDE for side in (sides if isinstance(sides, list) else [sides])):
                yield f"data.{name}", f"must be a multiple of {STRIDE}, a YOLO's coarsest stride. Use a size like 416."

    def data_folders(self, job: "Job") -> list[str]:
        return ["annotations", job.task_options.train_set, job.task_options.val_set]

    def check_layout(self, job: "Job", root: Path, splits: tuple[str, ...]) -> Iterator[str]:
        for split in splits:
            for path in job.task_options.split_paths(root, split):
                if not path.exists():
                    remedy = f"Lay the data out as COCO does, or change detection.{split}_set."
                    yield f"data.root: {path} does not exist. {remedy}"
