"""Files in a folder per class, as ImageNet and Kinetics are laid out."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from launcher.errors import RequestError


class Files(Protocol):
    """Rank 0 makes one and sends it to the others, so it must pickle, and be small."""

    def name(self, index: int) -> str:
        """For messages."""

    def read(self, index: int) -> bytes:
        """The file's content."""


class Source(Files, Protocol):
    labels: NDArray[np.int32]


SUFFIXES = {
    "image": (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm"),
    "video": (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".flv"),
    "mask": (".png", ".bmp", ".tif", ".tiff", ".pgm"),
}
STRAY = ("__MACOSX", "__pycache__", "@eaDir", "lost+found")
MAX_DEPTH = 8
LISTING_THREADS = 16  # on a network file system, listing is all waiting


class FolderFiles:
    """The names are one block of bytes: a million Python strings would be copied into each forked worker."""

    def __init__(self, folder: Path, names: list[str]) -> None:
        encoded = [os.fsencode(name) for name in names]
        self._prefix = os.fsencode(folder) + b"/"
        self._names = b"".join(encoded)
        self._ends = np.cumsum([0, *map(len, encoded)])

    def __len__(self) -> int:
        return len(self._ends) - 1

    def name(self, index: int) -> str:
        return os.fsdecode(self._prefix + self._names[self._ends[index] : self._ends[index + 1]])

    def relative(self, index: int) -> str:
        return self.name(index).removeprefix(os.fsdecode(self._prefix))

    def read(self, index: int) -> bytes:
        with open(self.name(index), "rb", buffering=0) as file:  # noqa: PTH123 (a Path costs more than the read)
            return file.readall()


class LabelledFiles(FolderFiles):
    def __init__(self, folder: Path, names: list[str], labels: list[int]) -> None:
        super().__init__(folder, names)
        self.labels = np.array(labels, np.int32)


def class_folders(folder: Path) -> list[str]:
    return [entry.name for entry in visible_entries(folder) if entry.is_dir()]


def list_classes(
    folder: Path, classes: list[str], listed_in: str, notice: Callable[[str], None], kind: str = "image"
) -> LabelledFiles:
    """`listed_in` says where `classes` came from."""
    folders = class_folders(folder)
    label_of = labels_for(folder, folders, classes, listed_in)
    with ThreadPoolExecutor(LISTING_THREADS) as pool:
        found = dict(zip(folders, pool.map(lambda name: list(files_in(folder, name, kind)), folders), strict=True))
    if not any(found.values()):
        raise RequestError(f"{folder} has no {kind}s in class folders. These count: {', '.join(SUFFIXES[kind])}.")
    if empty := [name for name, images in found.items() if not images]:
        notice(f"{len(empty)} class folder(s) hold no {kind}, such as {folder / empty[0]}.")
    if loose := [entry.path for entry in visible_entries(folder) if _is(entry, kind) and not entry.is_dir()]:
        notice(f"{len(loose)} {kind}(s) are in no class folder, and are left out, such as {loose[0]}.")
    labels = [label_of[name] for name, images in found.items() for _ in images]
    return LabelledFiles(folder, [image for images in found.values() for image in images], labels)


def labels_for(parent: Path, folders: list[str], classes: list[str], listed_in: str) -> dict[str, int]:
    """Match by the whole name; else, where only one class fits, in any letter case or by its first word.

    The first word is for lines like `n01440764 tench, Tinca tinca`, as ImageNet's own list has them.
    """
    loosely: dict[str, set[int]] = {}
    for label, name in enumerate(classes):
        for spelling in (name, *name.replace(",", " ").split()[:1]) if name not in folders else ():
            loosely.setdefault(spelling.casefold(), set()).add(label)
    labels = {name: min(fits) for name in folders if len(fits := loosely.get(name.casefold(), ())) == 1}
    labels |= {name: label for label, name in enumerate(classes)}
    if unknown := [name for name in folders if name not in labels]:
        raise RequestError(
            f"{parent / unknown[0]} is not among the {len(classes)} classes of {listed_in}"
            f"{f', nor are {len(unknown) - 1} more folders' if unknown[1:] else ''}. Add it there, or move the folder."
        )
    return labels


def visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            kept = [entry for entry in entries if not entry.name.startswith(".") and entry.name not in STRAY]
    except OSError as error:
        raise RequestError(f"data.root: {folder}: {error.strerror}. Every node must be able to read it.") from None
    return sorted(kept, key=lambda entry: entry.name)


def _is(entry: os.DirEntry[str], kind: str) -> bool:
    return entry.name.lower().endswith(SUFFIXES[kind])


def files_in(root: Path, relative: str, kind: str = "image") -> Iterator[str]:
    if relative.count("/") > MAX_DEPTH:
        raise RequestError(f"{root / relative} is over {MAX_DEPTH} folders deep. Is one of them a link to its parent?")
    for entry in visible_entries(root / relative):
        # By name first: asking whether a link is a folder costs a call for each image.
        if _is(entry, kind) and not entry.is_dir(follow_symlinks=False):
            yield f"{relative}/{entry.name}"
        elif entry.is_dir():
            yield from files_in(root, f"{relative}/{entry.name}", kind)
