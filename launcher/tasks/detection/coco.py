"""COCO's annotation files, as a few arrays."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.data.decode import Encoded, Pixels
from launcher.data.folder import Files, FolderFiles
from launcher.errors import RequestError

MAX_BYTES = 4 * 2**30
OBJECT = np.dtype([("image", "i4"), ("box", "f8", 4), ("area", "f8"), ("label", "i4"), ("crowd", "?")])
USED = {"images", "annotations", "categories", "id", "name", "file_name", "width", "height"}
USED |= {"image_id", "category_id", "bbox", "area", "iscrowd"}


@dataclass(frozen=True)
class Annotated:
    """Images in the order of their ids, which is the one in which pycocotools breaks ties."""

    files: Files
    ids: NDArray[Any]
    sizes: NDArray[np.int32]  # width and height
    objects: NDArray[Any]  # of OBJECT, sorted by image. A box is left, top, width and height
    starts: NDArray[np.int64]  # each image's first object, and the end
    category_ids: dict[int, Any]  # by label, as this file numbers them

    def __len__(self) -> int:
        return len(self.ids)

    def objects_of(self, index: int) -> NDArray[Any]:
        return self.objects[self.starts[index] : self.starts[index + 1]]

    def pixels(self, index: int) -> Pixels:
        width, height = self.sizes[index].tolist()
        if (pixels := Encoded(self.files.read(index)).turned_to_fit((height, width))).shape[:2] != (height, width):
            raise ValueError(f"it is {pixels.shape[1]} x {len(pixels)}, but was annotated as {width} x {height}")
        return pixels


def read_coco(file: Path) -> dict[str, Any]:
    try:
        if file.stat().st_size > MAX_BYTES:
            raise RequestError(f"{file} is over {MAX_BYTES >> 30} GB. Leave out its segmentations, or split it.")
        # The polygons are most of the file, and would take gigabytes.
        content = json.loads(file.read_bytes(), object_hook=lambda entry: {k: entry[k] for k in entry.keys() & USED})
    except OSError as error:
        raise RequestError(f"data.root: {file}: {error.strerror}. Every node must be able to read it.") from None
    except json.JSONDecodeError as error:
        raise RequestError(f"{file}:{error.lineno}: this is not JSON ({error.msg}). Copy or export it again.") from None
    except (ValueError, RecursionError):
        raise RequestError(f"{file} is not JSON in UTF-8, or is nested too deeply. Export it again.") from None
    for key in ("images", "annotations", "categories"):
        if not isinstance(content, dict) or not isinstance(content.get(key), list):
            raise RequestError(f"{file} has no list of {key}. Give a file in COCO's format for object detection.")
    return content


def classes_of(content: dict[str, Any], file: object) -> list[str]:
    return list(_categories(content, file).values())


def annotated(
    content: dict[str, Any], file: Path, folder: Path, classes: list[str], listed_in: str, files: Files | None = None
) -> Annotated:
    """Categories are matched by name, since ids have gaps and can differ between the splits."""
    names, label_of = _categories(content, file), {name.casefold(): label for label, name in enumerate(classes)}
    label_of |= {name: label for label, name in enumerate(classes)}
    labels = {number: label_of.get(name, label_of.get(name.casefold())) for number, name in names.items()}
    images = _by_id(_entries(content, "images", file, _image), "images", file)
    index_of = {number: index for index, number in enumerate(images)}

    def an_object(entry: dict[str, Any]) -> tuple[Any, ...]:
        image, category, box = entry["image_id"], entry["category_id"], [float(side) for side in entry["bbox"]]
        if image not in index_of or category not in names:
            lacking = f"image {image!r}" if image not in index_of else f"category {category!r}"
            raise ValueError(f"the file lists no {lacking}")
        if labels[category] is None:
            raise ValueError(f"{names[category]} is not among the {len(classes)} classes of {listed_in}")
        if len(box) != 4 or not math.isfinite(sum(box)):
            raise ValueError("its bbox is not four numbers: left, top, width and height")
        area = float(entry.get("area") or box[2] * box[3])
        return index_of[image], box, area, labels[category], bool(int(entry.get("iscrowd") or 0))

    objects = np.array(_entries(content, "annotations", file, an_object), OBJECT)
    if not len(objects):
        raise RequestError(f"{file} has no boxes, so nothing can be learned or scored. Give a file with annotations.")
    objects = objects[np.argsort(objects["image"], kind="stable")]
    return Annotated(
        files or FolderFiles(folder, [name for name, _ in images.values()]),
        np.array(list(images)),
        np.array([size for _, size in images.values()], np.int32),
        objects,
        np.searchsorted(objects["image"], np.arange(len(images) + 1)),
        {label: number for number, label in labels.items() if label is not None},
    )


def _image(entry: dict[str, Any]) -> tuple[Any, tuple[str, tuple[int, int]]]:
    size = int(entry["width"]), int(entry["height"])
    if not 0 < min(size) <= max(size) < 2**31:
        raise ValueError(f"it is {size[0]} x {size[1]} pixels")
    return entry["id"], (str(entry["file_name"]).replace("\\", "/"), size)


def _categories(content: dict[str, Any], file: object) -> dict[Any, str]:
    """Their names by id. Namesakes are told apart by it."""
    listed = _entries(content, "categories", file, lambda entry: (entry["id"], str(entry["name"])))
    named, seen = _by_id(listed, "categories", file), set[str]()
    for number, name in named.items():
        named[number] = f"{name} ({number})" if name in seen else name
        seen.add(name)
    return named


def _by_id(pairs: list[tuple[Any, Any]], key: str, file: object) -> dict[Any, Any]:
    if {type(number) for number, _ in pairs} not in ({int}, {str}, set()):
        raise RequestError(f"{file}: the ids of its {key} must be all whole numbers, or all text. Number them anew.")
    found: dict[Any, Any] = {}
    for number, value in sorted(pairs, key=lambda pair: pair[0]):
        if number in found:
            raise RequestError(f"{file}: two of its {key} have the id {number!r}. Give each its own.")
        found[number] = value
    return found


def _entries(content: dict[str, Any], key: str, file: object, read: Callable[[Any], Any]) -> list[Any]:
    found = []
    for number, entry in enumerate(content[key]):
        try:
            found.append(read(entry))
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            problem = f"it has no {error}" if isinstance(error, KeyError) else error
            raise RequestError(f"{file}: {key}[{number}]: {problem}. Correct or remove that entry.") from None
    return found
