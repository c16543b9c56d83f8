"""The images to pack: in class folders, or in any of the shapes in which ImageNet is distributed."""

import os
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from launcher.data.folder import SUFFIXES, class_folders, list_classes, visible_entries
from launcher.data.pack.labels import find_labels, read_labels
from launcher.errors import RequestError


class Original(NamedTuple):
    name: str  # its class, a slash, and the rest
    file: str
    offset: int = 0
    length: int = -1

    @property
    def folder(self) -> str:
        return self.name.partition("/")[0]

    def read(self) -> bytes:
        with open(self.file, "rb") as file:  # noqa: PTH123 (a Path costs more than the read)
            file.seek(self.offset)
            return file.read(self.length)


class Listing(NamedTuple):
    classes: list[str]
    images: list[Original]  # in the order of the same images unpacked into class folders


def list_originals(source: Path, labels: Path | None, notice: Callable[[str], None]) -> dict[str, Listing]:
    found: dict[str, Listing] = {}
    for split in ("train", "val"):
        folder, archive = source / split, source / f"ILSVRC2012_img_{split}.tar"
        if folder.is_dir() and (classes := class_folders(folder)):
            tars = (entry.name for entry in visible_entries(folder) if entry.name.endswith(".tar"))
            if left := next((name for name in tars if name[:-4] not in classes and "ILSVRC" not in name), None):
                raise RequestError(f"{folder} has class folders, but {left} is not unpacked. Unpack all, or none.")
            listed = list_classes(folder, classes, str(folder), notice)
            paths = map(listed.name, range(len(listed.labels)))
            found[split] = Listing(classes, [Original(path.removeprefix(f"{folder}/"), path) for path in paths])
            if labels and split == "val":
                notice(f"{folder} has class folders, so {labels} is not used.")
        elif images := (folder.is_dir() and list(_in_flat(folder))) or (archive.is_file() and list(_in_tar(archive))):
            if loose := [image for image in images if "/" not in image.name]:
                if split == "train":
                    raise RequestError(f"{loose[0].file}: {loose[0].name} is in no class. Put it in a class's folder.")
                known = found["train"].classes if found else None
                class_of = read_labels(labels or find_labels(source), sorted(image.name for image in loose), known)
                images = [
                    image if "/" in image.name else image._replace(name=f"{class_of[image.name]}/{image.name}")
                    for image in images
                ]
            images.sort(key=lambda image: image.name.split("/"))
            found[split] = Listing(sorted({image.folder for image in images}), images)
        else:
            notice(f"{source} has no {split} images.")
    if not found:
        raise RequestError(f"{source} has nothing to pack. Give the folder with train/ and val/, or the ILSVRC tars.")
    return found


def _in_flat(folder: Path) -> Iterator[Original]:
    for entry in visible_entries(folder):
        if entry.name.lower().endswith(SUFFIXES["image"]):
            yield Original(entry.name, entry.path)
        elif entry.name.endswith(".tar"):
            yield from _in_tar(Path(entry.path), "" if entry.name.startswith("ILSVRC") else entry.name[:-4] + "/")


def _in_tar(path: Path, prefix: str = "") -> Iterator[Original]:
    with path.open("rb") as file:
        try:
            yield from _members(file, 0, os.fstat(file.fileno()).st_size, prefix)
        except tarfile.TarError as error:
            raise RequestError(f"{path} is not a whole, uncompressed tar file ({error}). Fetch it again.") from None


def _members(file: IO[bytes], start: int, end: int, prefix: str) -> Iterator[Original]:
    """Only the headers are read. The training tar holds a tar for each class."""
    file.seek(start)
    with tarfile.open(fileobj=file, mode="r:") as tar:
        members = [member for member in tar if member.isfile()]
        # tarfile takes a cut between two members for the end.
        if tar.offset + tarfile.BLOCKSIZE > end:
            raise tarfile.ReadError("it is cut short")
    for member in members:
        name = PurePosixPath(member.name)
        if name.name.startswith("."):
            continue
        if name.suffix == ".tar" and not prefix:
            yield from _members(file, member.offset_data, member.offset_data + member.size, f"{name.stem}/")
        elif name.suffix.lower() in SUFFIXES["image"]:
            yield Original(prefix + name.name, file.name, member.offset_data, member.size)
