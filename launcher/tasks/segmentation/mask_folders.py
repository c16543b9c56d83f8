"""Listing, reading and checking segmentation data: images in `images/`, and masks of the same names in `masks/`."""

import io
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from launcher.data.decoder import DECODE_ERRORS, EncodedImage, Pixels
from launcher.data.folder import LISTING_THREADS, SUFFIXES, Files, FolderFiles, files_in
from launcher.data.sampler import evenly_spaced
from launcher.errors import RequestError
from launcher.runtime.distributed.parallel_map import ParallelMap

# `IGNORED` labels a pixel that is neither learned nor scored. `INVALID` marks a mask value that is neither a class nor
# in `segmentation.ignore`.
IGNORED, INVALID = -1, -2
MAX_CLASSES, MAX_MASK_VALUE = 256, 2**16 - 1
WHITE = 255  # In a black-and-white mask, this value stands for class 1.
MAX_CHECKED_MASKS = 200  # The number of masks of each split that are checked before training.


@dataclass(frozen=True)
class MaskedImages:
    """The images of one split and their masks. An image and its mask have the same index."""

    images: Files
    masks: Files
    count: int

    def __len__(self) -> int:
        return self.count


class UnknownLabelError(ValueError):
    """A mask has a value that is neither a class nor ignored."""


class LabelMap:
    """Converts the values in a mask file to class labels. The values in `ignore` become `IGNORED`."""

    def __init__(self, num_classes: int, ignore: Collection[int]) -> None:
        self._num_classes = num_classes
        self._table = np.full(MAX_MASK_VALUE + 1, INVALID, np.int16)
        self._table[:num_classes] = range(num_classes)
        self._table[WHITE] = 1 if num_classes == 2 else self._table[WHITE]
        self._table[[value for value in ignore if value <= MAX_MASK_VALUE]] = IGNORED

    def __call__(self, mask: NDArray[Any]) -> NDArray[np.int16]:
        """Return the label of each pixel. Raise `UnknownLabelError` for a value that has none."""
        labels = self._table.take(mask)
        if labels.min() == INVALID:
            raise UnknownLabelError(
                f"its mask has the label {mask[labels == INVALID][0]}, but the classes run from 0 to "
                f"{self._num_classes - 1}. Add that label to segmentation.ignore, or raise segmentation.num_classes"
            )
        return labels


def decode_mask(content: bytes) -> NDArray[Any]:
    """Return the grey values or palette indices of a mask file as a 2D array. Raise `ValueError` for other images."""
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
    if mask.dtype.kind == "f" or not 0 <= mask.min() <= mask.max() <= MAX_MASK_VALUE:
        raise ValueError(f"its mask has values that are not whole numbers from 0 to {MAX_MASK_VALUE}")
    return mask.astype(np.uint16)


def read_image_and_mask(source: MaskedImages, index: int) -> tuple[Pixels, NDArray[Any]]:
    """Return the pixels of the image `index` and the raw values of its mask. Raise `ValueError` if the sizes differ."""
    mask = decode_mask(source.masks.read(index))
    pixels = EncodedImage(source.images.read(index)).pixels_for_annotation(mask.shape)
    if mask.shape != pixels.shape[:2]:
        raise ValueError(f"it is {pixels.shape[1]} x {len(pixels)}, but its mask is {mask.shape[1]} x {len(mask)}")
    return pixels, mask


def list_masked_images(folder: Path, notice: Callable[[str], None]) -> MaskedImages:
    """Pair each image in `folder/images` with the mask in `folder/masks` that has its name, apart from the suffix.

    A mask whose name differs only in letter case is used if there is no exact match.
    """

    def stem(name: str) -> str:
        """Return a relative path without its first folder (`images/` or `masks/`) and its suffix."""
        return name.partition("/")[2].rpartition(".")[0]

    images, masks = list(files_in(folder, "images")), list(files_in(folder, "masks", "mask"))
    if not images:
        raise RequestError(f"{folder / 'images'} has no images. The known suffixes are {', '.join(SUFFIXES['image'])}.")
    mask_by_stem = {stem(name).casefold(): name for name in masks} | {stem(name): name for name in masks}
    paired_masks = [mask_by_stem.get(stem(name)) or mask_by_stem.get(stem(name).casefold(), "") for name in images]
    if without_mask := [name for name, mask in zip(images, paired_masks, strict=True) if not mask]:
        raise RequestError(
            f"{len(without_mask)} image(s) have no mask, such as {folder / without_mask[0]}. "
            f"Save its mask as {folder / 'masks' / stem(without_mask[0])}.png, or move the image away."
        )
    if unused_masks := sorted(set(masks) - set(paired_masks)):
        notice(f"{len(unused_masks)} mask(s) have no image, and are left out, such as {folder / unused_masks[0]}.")
    return MaskedImages(FolderFiles(folder, images), FolderFiles(folder, paired_masks), len(images))


def _mask_values(file: str) -> list[int]:
    """Return the distinct values in a mask file, or an empty list if the file is unreadable."""
    try:
        return np.flatnonzero(np.bincount(decode_mask(Path(file).read_bytes()).ravel())).tolist()
    except DECODE_ERRORS:
        return []


def count_classes(source: MaskedImages, ignore: Collection[int], parallel_map: ParallelMap) -> int:
    """Read every mask, and return the number of classes: one more than the highest value that is not in `ignore`.

    The number is at least 2, and black-and-white masks have exactly 2 classes.
    """
    values_by_mask = parallel_map(_mask_values, map(source.masks.name, range(len(source))))
    mask_with_value = {value: index for index, values in enumerate(values_by_mask) for value in values}
    labels = mask_with_value.keys() - set(ignore)
    if (highest := max(labels | {1})) >= MAX_CLASSES:
        raise RequestError(
            f"{source.masks.name(mask_with_value[highest])} has the label {highest}. Number the classes from 0 to at "
            f"most {MAX_CLASSES - 1}, or add that label to segmentation.ignore."
        )
    return 2 if labels <= {0, WHITE} else highest + 1


def check_masks(sources: list[MaskedImages], label_map: LabelMap) -> None:
    """Read a sample of each split's masks, and raise if it shows a wrong option or format, or only one class.

    Such a mistake spoils most masks, so it is refused before training. A few damaged files are left to the loader.
    """
    if len({label for source in sources for label in _sampled_labels(source, label_map)} - {IGNORED}) < 2:
        raise RequestError(
            f"Masks such as {sources[0].masks.name(0)} hold only one class that is not ignored, so any model would be "
            f"perfect. For black-and-white masks (0 and {WHITE}), set segmentation={{num_classes: 2, ignore: []}}."
        )


def _sampled_labels(source: MaskedImages, label_map: LabelMap) -> set[int]:
    """Return the labels in an evenly spaced sample of the masks.

    Raise if any sampled mask has a value that is not a class, or if more than half of the sample is unreadable.
    """
    labels: set[int] = set()

    def collect_labels(index: int) -> str | None:
        """Add the labels of the mask `index` to `labels`. Return what is wrong with the sample, if anything."""
        try:
            labels.update(np.unique(label_map(read_image_and_mask(source, index)[1])).tolist())
        except UnknownLabelError as error:
            raise RequestError(f"{source.images.name(index)}: {error}.") from None
        except DECODE_ERRORS as error:
            return f"{source.images.name(index)}: {error}."
        return None

    indices = evenly_spaced(len(source), MAX_CHECKED_MASKS).tolist()
    with ThreadPoolExecutor(LISTING_THREADS) as pool:
        problems = [problem for problem in pool.map(collect_labels, indices) if problem]
    if 2 * len(problems) > len(indices):
        raise RequestError(problems[0])
    return labels
