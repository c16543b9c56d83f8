"""Reading and checking an annotation file in COCO's format, and holding its content as a few compact arrays."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.data.decoder import EncodedImage, Pixels
from launcher.data.folder import Files, FolderFiles
from launcher.errors import RequestError

MAX_FILE_BYTES = 4 * 2**30
OBJECT_DTYPE = np.dtype([("image", "i4"), ("box", "f8", 4), ("area", "f8"), ("label", "i4"), ("crowd", "?")])
USED_KEYS = {"images", "annotations", "categories", "id", "name", "file_name", "width", "height"}
USED_KEYS |= {"image_id", "category_id", "bbox", "area", "iscrowd"}


@dataclass(frozen=True)
class CocoImages:
    """The images of one split and their objects, in the order of the image ids, by which pycocotools breaks ties."""

    files: Files
    ids: NDArray[Any]  # Each image's id in the annotation file.
    sizes: NDArray[np.int32]  # Each image's annotated width and height.
    objects: NDArray[Any]  # Records of `OBJECT_DTYPE`, sorted by image. A box is left, top, width and height.
    starts: NDArray[np.int64]  # The index in `objects` of each image's first object, followed by `len(objects)`.
    category_ids: dict[int, Any]  # For each label, the id of its category in the annotation file.

    def __len__(self) -> int:
        return len(self.ids)

    def image_objects(self, index: int) -> NDArray[Any]:
        """Return the records of the objects in the image `index`."""
        return self.objects[self.starts[index] : self.starts[index + 1]]

    def read_pixels(self, index: int) -> Pixels:
        """Decode the image `index`. Raise `ValueError` if its size is not the annotated size."""
        width, height = self.sizes[index].tolist()
        if (pixels := EncodedImage(self.files.read(index)).pixels_for_annotation((height, width))).shape[:2] != (
            height,
            width,
        ):
            raise ValueError(f"it is {pixels.shape[1]} x {len(pixels)}, but was annotated as {width} x {height}")
        return pixels


def read_coco(file: Path) -> dict[str, Any]:
    """Return the JSON content of an annotation file, with only the keys that detection uses."""
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise RequestError(f"{file} is over {MAX_FILE_BYTES >> 30} GB. Leave out its segmentations, or split it.")
        # Unused keys are dropped during parsing, because the polygons are most of the file and would take gigabytes.
        content = json.loads(file.read_bytes(), object_hook=lambda item: {k: item[k] for k in item.keys() & USED_KEYS})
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


def parse_annotations(
    content: dict[str, Any], file: Path, folder: Path, classes: list[str], listed_in: str, files: Files | None = None
) -> CocoImages:
    """Check the `content` of the annotation `file`, and convert it to arrays.

    An object's label is the position of its category's name in `classes`. Names are matched, and not ids, because ids
    have gaps and can differ between the splits. `listed_in` says in messages where `classes` comes from. The images
    are read from `folder`, unless `files` supplies them.
    """
    names = category_names(content, file)
    label_by_name = {name.casefold(): label for label, name in enumerate(classes)}
    label_by_name |= {name: label for label, name in enumerate(classes)}
    labels = {category: label_by_name.get(name, label_by_name.get(name.casefold())) for category, name in names.items()}
    images = _sort_by_id(_parse_entries(content, "images", file, _parse_image), "images", file)
    index_by_id = {image_id: index for index, image_id in enumerate(images)}

    def parse_object(entry: dict[str, Any]) -> tuple[Any, ...]:
        """Return an entry of `annotations` as a record of `OBJECT_DTYPE`."""
        image, category, box = entry["image_id"], entry["category_id"], [float(value) for value in entry["bbox"]]
        if image not in index_by_id or category not in names:
            missing = f"image {image!r}" if image not in index_by_id else f"category {category!r}"
            raise ValueError(f"the file lists no {missing}")
        if labels[category] is None:
            raise ValueError(f"{names[category]} is not among the {len(classes)} classes of {listed_in}")
        if len(box) != 4 or not math.isfinite(sum(box)):
            raise ValueError("its bbox is not four numbers: left, top, width and height")
        area = float(entry.get("area") or box[2] * box[3])
        return index_by_id[image], box, area, labels[category], bool(int(entry.get("iscrowd") or 0))

    objects = np.array(_parse_entries(content, "annotations", file, parse_object), OBJECT_DTYPE)
    if not len(objects):
        raise RequestError(f"{file} has no boxes, so nothing can be learned or scored. Give a file with annotations.")
    objects = objects[np.argsort(objects["image"], kind="stable")]
    return CocoImages(
        files=files or FolderFiles(folder, [name for name, _ in images.values()]),
        ids=np.array(list(images)),
        sizes=np.array([size for _, size in images.values()], np.int32),
        objects=objects,
        starts=np.searchsorted(objects["image"], np.arange(len(images) + 1)),
        category_ids={label: category for category, label in labels.items() if label is not None},
    )


def _parse_image(entry: dict[str, Any]) -> tuple[Any, tuple[str, tuple[int, int]]]:
    """Return an entry of `images` as (id, (file name, (width, height)))."""
    size = int(entry["width"]), int(entry["height"])
    if not 0 < min(size) <= max(size) < 2**31:
        raise ValueError(f"its size of {size[0]} x {size[1]} pixels is impossible")
    return entry["id"], (str(entry["file_name"]).replace("\\", "/"), size)


def category_names(content: dict[str, Any], file: Path) -> dict[Any, str]:
    """Map each category's id to its name, in the order of the ids. A repeated name gets its id appended."""
    pairs = _parse_entries(content, "categories", file, lambda entry: (entry["id"], str(entry["name"])))
    names, seen = _sort_by_id(pairs, "categories", file), set[str]()
    for category, name in names.items():
        names[category] = f"{name} ({category})" if name in seen else name
        seen.add(name)
    return names


def _sort_by_id(pairs: list[tuple[Any, Any]], key: str, file: Path) -> dict[Any, Any]:
    """Return (id, value) pairs as a dict in the order of the ids, which must be unique and all of one type.

    For messages, `key` names the list in `file` that the pairs come from.
    """
    if {type(entry_id) for entry_id, _ in pairs} not in ({int}, {str}, set()):
        raise RequestError(f"{file}: the ids of its {key} must be all whole numbers, or all text. Renumber them.")
    by_id: dict[Any, Any] = {}
    for entry_id, value in sorted(pairs, key=lambda pair: pair[0]):
        if entry_id in by_id:
            raise RequestError(f"{file}: two of its {key} have the id {entry_id!r}. Give each a different id.")
        by_id[entry_id] = value
    return by_id


def _parse_entries(content: dict[str, Any], key: str, file: Path, parse: Callable[[Any], Any]) -> list[Any]:
    """Apply `parse` to each entry of the list `content[key]`. If an entry is bad, the error names it and `file`."""
    parsed = []
    for position, entry in enumerate(content[key]):
        try:
            parsed.append(parse(entry))
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            problem = f"it has no {error}" if isinstance(error, KeyError) else error
            raise RequestError(f"{file}: {key}[{position}]: {problem}. Correct or remove that entry.") from None
    return parsed
