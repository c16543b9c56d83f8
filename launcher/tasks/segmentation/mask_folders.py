"""Images in `images/`, and their labels under the same names in `masks/`."""

import io
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from launcher.data.decode import UNREADABLE, Encoded, Pixels
from launcher.data.folder import LISTING_THREADS, SUFFIXES, Files, FolderFiles, files_in
from launcher.data.sampler import evenly_spaced
from launcher.errors import RequestError

IGNORED, STRAY = -1, -2
MAX_CLASSES, MAX_LABEL = 256, 2**16 - 1
WHITE = 255  # the second class, in a mask of black and white
LOOKED_AT = 200  # masks of each split, before training, where the number of classes is given


@dataclass(frozen=True)
class Masked:
    images: Files
    masks: Files
    count: int

    def __len__(self) -> int:
        return self.count


class Labelling:
    """From the numbers in a mask to classes."""

    def __init__(self, classes: int, ignore: Collection[int]) -> None:
        self._classes, self._table = classes, np.full(MAX_LABEL + 1, STRAY, np.int16)
        self._table[:classes] = range(classes)
        self._table[WHITE] = 1 if classes == 2 else self._table[WHITE]
        self._table[[label for label in ignore if label <= MAX_LABEL]] = IGNORED

    def __call__(self, mask: NDArray[Any]) -> NDArray[np.int16]:
        labels = self._table.take(mask)
        if labels.min() == STRAY:
            raise ValueError(
                f"its mask has the label {mask[labels == STRAY][0]}, but there are {self._classes} classes, from 0. "
                "Add it to segmentation.ignore, or raise segmentation.num_classes"
            )
        return labels


def decode_mask(content: bytes) -> NDArray[Any]:
    """Of a palette image, the indices."""
    try:
        mask = np.asarray(Image.open(io.BytesIO(content)))
    except Image.UnidentifiedImageError:
        raise ValueError("its mask is not an image") from None
    if mask.ndim == 3:
        if mask.shape[2] > 2 and (mask[..., 1:3] != mask[..., :1]).any():
            raise ValueError("its mask has colours. Save the labels as grey values, or as a palette's indices")
        mask = mask[..., 0]
    if mask.dtype == np.uint8:
        return mask
    if mask.dtype.kind == "f" or not 0 <= mask.min() <= mask.max() <= MAX_LABEL:
        raise ValueError(f"its mask has values that are not whole numbers from 0 to {MAX_LABEL}")
    return mask.astype(np.uint16)


def read_pair(source: Masked, index: int) -> tuple[Pixels, NDArray[Any]]:
    mask = decode_mask(source.masks.read(index))
    pixels = Encoded(source.images.read(index)).turned_to_fit(mask.shape)
    if mask.shape != pixels.shape[:2]:
        raise ValueError("it is {1} x {0}, but its mask is {3} x {2}".format(*pixels.shape[:2], *mask.shape))
    return pixels, mask


def list_masked(folder: Path, notice: Callable[[str], None]) -> Masked:
    def stem(name: str) -> str:
        return name.partition("/")[2].rpartition(".")[0]

    images, listed = list(files_in(folder, "images")), list(files_in(folder, "masks", "mask"))
    if not images:
        raise RequestError(f"{folder / 'images'} has no images. These count: {', '.join(SUFFIXES['image'])}.")
    masks = {stem(name).casefold(): name for name in listed} | {stem(name): name for name in listed}
    paired = [masks.get(stem(name)) or masks.get(stem(name).casefold(), "") for name in images]
    if lonely := [name for name, mask in zip(images, paired, strict=True) if not mask]:
        raise RequestError(
            f"{len(lonely)} image(s) have no mask, such as {folder / lonely[0]}. "
            f"Save it as {folder / 'masks' / stem(lonely[0])}.png, or move the image away."
        )
    if spare := sorted(set(listed) - set(paired)):
        notice(f"{len(spare)} mask(s) have no image, and are left out, such as {folder / spare[0]}.")
    return Masked(FolderFiles(folder, images), FolderFiles(folder, paired), len(images))


def _labels_in(file: str) -> list[int]:
    try:
        return np.flatnonzero(np.bincount(decode_mask(Path(file).read_bytes()).ravel())).tolist()
    except UNREADABLE:
        return []


def count_classes(source: Masked, ignore: Collection[int], parallel_map: Callable[..., Iterable[list[int]]]) -> int:
    """By reading every mask. `parallel_map` is a `map`."""
    found = parallel_map(_labels_in, map(source.masks.name, range(len(source))))
    where = {label: index for index, own in enumerate(found) for label in own}
    labels = where.keys() - set(ignore)
    if (highest := max(labels | {1})) >= MAX_CLASSES:
        raise RequestError(
            f"{source.masks.name(where[highest])} has the label {highest}. Number the classes from 0 to at most "
            f"{MAX_CLASSES - 1}, or add it to segmentation.ignore."
        )
    return 2 if labels <= {0, WHITE} else highest + 1


def check_masks(sources: list[Masked], labelling: Labelling) -> None:
    """A wrong option or format spoils most masks, and is refused now. A damaged file is left to the loader."""
    if len({label for source in sources for label in _sampled_labels(source, labelling)} - {IGNORED}) < 2:
        raise RequestError(
            f"Masks such as {sources[0].masks.name(0)} hold only one class that is not ignored, so any model would be "
            f"perfect. For masks of black and white, which is {WHITE}, set segmentation={{num_classes: 2, ignore: []}}."
        )


def _sampled_labels(source: Masked, labelling: Labelling) -> set[int]:
    labels: set[int] = set()

    def problem(index: int) -> str | None:
        try:
            labels.update(np.unique(labelling(read_pair(source, index)[1])).tolist())
        except UNREADABLE as error:
            return f"{source.images.name(index)}: {error}."
        return None

    with ThreadPoolExecutor(LISTING_THREADS) as pool:
        found = list(pool.map(problem, evenly_spaced(len(source), LOOKED_AT).tolist()))
    problems = [text for text in found if text]
    if fatal := [text for text in problems if "segmentation.ignore" in text or 2 * len(problems) > len(found)]:
        raise RequestError(fatal[0])
    return labels
