"""The description and the options of semantic segmentation."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from launcher.spec.options.fields import (
    OneOrMany,
    Positive,
    Section,
    Share,
    Span,
    Whole,
)
from launcher.spec.tasks.task_spec import CLASS_LABEL_KEYS, IMAGE_CLASSIFICATION_KEYS, TaskSpec

if TYPE_CHECKING:
    from launcher.spec.job import Job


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
