"""The description and the options of video classification."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.spec.options.fields import (
    Conflict,
    Count,
    Location,
    Positive,
    Section,
    Share,
)
from launcher.spec.tasks.classification import ClassificationSpec
from launcher.spec.tasks.task_spec import IMAGE_CLASSIFICATION_KEYS

if TYPE_CHECKING:
    from launcher.spec.job import Job

from launcher.spec.tasks.classification import check_class_folders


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


class VideoSpec(ClassificationSpec):
    implementation = "launcher.tasks.video.task:VideoClassification"
    options = VideoOptions
    unused_keys = IMAGE_CLASSIFICATION_KEYS
    extra = ("av", "video")
    reads_packs = False
    smoke_val_samples = 4

    def defaults(self) -> dict[str, dict[str, Any]]:
        data = {"image_size": 112, "mean": [0.43216, 0.394666, 0.37645], "std": [0.22803, 0.22145, 0.216989]}
        return {"model": {"name": "r2plus1d_18"}, "data": data, "train": {"draw": 4}}

    def conflicts(self, job: "Job") -> Iterator[Conflict]:
        yield from super().conflicts(job)
        if job.compress.method == "qat":
            yield (
                "compress.method",
                "is qat, which has no int8 form of a video model's 3D convolutions. Prune it instead.",
            )

    def cache_folders(self, job: "Job") -> list[Path]:
        return [index_folder(job)]

    def check_layout(self, job: "Job", root: Path, splits: tuple[str, ...]) -> Iterator[str]:
        return check_class_folders(root, splits, "Put each video in its class's folder.")


def index_folder(job: "Job") -> Path:
    """Return the folder in which the lengths of the videos are cached."""
    return Path(job.task_options.index_dir or Path(job.runs_dir, ".video-index"))
