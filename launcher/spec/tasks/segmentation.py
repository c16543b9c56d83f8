"""The options of semantic segmentation, and what validating and submitting a job must know about that task."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveFloat

from launcher.spec.options.fields import Fraction, OneOrMany, Range, Section
from launcher.spec.tasks.task_spec import CLASS_LABEL_KEYS, IMAGE_CLASSIFICATION_KEYS, TaskSpec

if TYPE_CHECKING:
    from launcher.spec.job import Job


class SegmentationOptions(Section):
    """The `segmentation` section of a job."""

    num_classes: Annotated[int, Field(ge=2, le=256)] | None = None
    """The number of classes, whose labels in the masks run from 0 to `num_classes` - 1. Default: the number of names in
    `data.classes`, or else one more than the highest label in the training masks that is not ignored."""
    ignore: Annotated[list[NonNegativeInt], OneOrMany] = [255]
    """The labels in the masks whose pixels count in neither the loss nor the scores."""
    zoom: Range = [0.5, 2.0]
    """The range of the random factor by which a training image is scaled before it is cropped."""
    mirror: Fraction = 0.5
    """The probability that a training image is mirrored left to right."""
    scales: Annotated[list[PositiveFloat], OneOrMany, Field(min_length=1)] = [1.0]
    """The factors by which validation scales each image. The class probabilities are summed over these scales."""
    flip: bool = False
    """Whether validation also predicts on the mirror image, at each of `scales`, and adds those probabilities."""
    windows: bool = True
    """Whether validation covers an image with sliding windows of `data.image_size`. Otherwise, the model sees the whole
    image at once."""
    overlap: Annotated[float, Field(ge=0, le=0.9)] = 0.33
    """The smallest overlap between neighbouring sliding windows in validation, as a fraction of a window's side."""


class SegmentationSpec(TaskSpec):
    implementation = "launcher.tasks.segmentation.task:Segmentation"
    options = SegmentationOptions
    unused_keys = (*IMAGE_CLASSIFICATION_KEYS, *CLASS_LABEL_KEYS, "augment.erasing", "model.dropout")

    def defaults(self) -> dict[str, dict[str, Any]]:
        return {"model": {"name": "deeplabv3_resnet50"}, "data": {"image_size": 480}, "train": {"draw": 4}}

    def data_folders(self, job: "Job") -> list[str]:
        return [split + name for split in ("train", "val") for name in ("", "/images", "/masks")]

    def check_layout(self, job: "Job", root: Path, splits: tuple[str, ...]) -> Iterator[str]:
        for folder in (f"{split}/{kind}" for split in splits for kind in ("images", "masks")):
            if not (root / folder).is_dir():
                remedy = "It needs train/ and val/, each with images/ and masks/."
                yield f"data.root: {root} has no {folder}/ folder. {remedy}"
