"""Whether `data.root` is laid out as the job's task needs, by a few looks that cost nothing."""

import os
from collections.abc import Iterator
from pathlib import Path

from launcher.errors import RequestError
from launcher.spec.job import Job
from launcher.spec.pack import is_pack, open_pack


def problems_with_layout(job: Job, splits: tuple[str, ...]) -> Iterator[str]:
    root = Path(str(job.data.root))
    holds, check = LAYOUTS.get(job.task, ("the data", None))
    if not (root.is_dir() if check else root.exists()):
        yield (
            f"data.root: {root} is not a folder. Point it at the one that holds {holds}. "
            "If that exists only on the compute nodes, set data.node_local=true."
        )
    elif check and job.task != "classification" and is_pack(root):
        yield f"data.root: {root} is a pack, which only classification reads. Give the folder that holds {holds}."
    elif check:
        yield from check(job, root, splits)


def _of_images(job: Job, root: Path, splits: tuple[str, ...]) -> Iterator[str]:
    if is_pack(root):
        try:
            open_pack(root, splits)
        except RequestError as error:
            yield f"data.root: {error}"
    elif (root / "ILSVRC2012_img_train.tar").exists() and not (root / "train").is_dir():
        yield f"data.root: {root} holds ImageNet's tars. Give the folder that `launcher data pack` makes of them."
    else:
        yield from _of_class_folders(job, root, splits)


def _of_class_folders(job: Job, root: Path, splits: tuple[str, ...]) -> Iterator[str]:
    remedy = "video in its class's" if job.task == "video" else "image in its class's, or use `launcher data pack`"
    for split in splits:
        folder = root / split
        if not folder.is_dir():
            yield f"data.root: {root} has no {split}/ folder. It needs train/ and val/, each with a folder per class."
            continue
        with os.scandir(folder) as entries:
            if not any(entry.is_dir() for entry in entries):
                yield f"data.root: {folder} has no folders. Put each {remedy}."


def _of_coco(job: Job, root: Path, splits: tuple[str, ...]) -> Iterator[str]:
    for split in splits:
        for path in job.detection.places(root, split):
            if not path.exists():
                yield f"data.root: {path} does not exist. Lay the data out as COCO's, or change detection.{split}_set."


def _of_masks(job: Job, root: Path, splits: tuple[str, ...]) -> Iterator[str]:
    for folder in (f"{split}/{kind}" for split in splits for kind in ("images", "masks")):
        if not (root / folder).is_dir():
            yield f"data.root: {root} has no {folder}/ folder. It needs train/ and val/, each with images/ and masks/."


LAYOUTS = {
    "classification": ("train/ and val/", _of_images),
    "video": ("train/ and val/", _of_class_folders),
    "detection": ("annotations/", _of_coco),
    "segmentation": ("train/ and val/", _of_masks),
}
