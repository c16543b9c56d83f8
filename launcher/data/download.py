"""Downloading a public data set."""

import http.client
import shutil
import tarfile
import urllib.error
import urllib.parse
import urllib.request
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

from launcher.errors import RequestError
from launcher.runs.files import checksum_of

Counting = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]
PIECE, TIMEOUT, TRIES = 2**20, 60, 3
WORK = ".archives"


@dataclass(frozen=True)
class Archive:
    url: str
    md5: str  # the only checksum that is published for these
    folders: tuple[str, ...]  # inside it; each goes to the destination under its last name

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


def _imagenette(name: str, md5: str) -> list[Archive]:
    return [Archive(f"https://s3.amazonaws.com/fast-ai-imageclas/{name}.tgz", md5, (f"{name}/train", f"{name}/val"))]


COCO = "https://s3.amazonaws.com/images.cocodataset.org"
DATA_SETS = {
    "imagenette": _imagenette("imagenette2", "fe2fc210e6bb7c5664d602c3cd71e612"),
    "imagenette-320": _imagenette("imagenette2-320", "3df6f0d01a2c9592104656642f5e78a3"),
    "imagenette-160": _imagenette("imagenette2-160", "e793b78cc4c9e9a4ccc0c1155377a412"),
    "coco": [
        Archive(
            f"{COCO}/annotations/annotations_trainval2017.zip", "f4bbac642086de4f52a3fdda2de5fa2c", ("annotations",)
        ),
        Archive(f"{COCO}/zips/val2017.zip", "442b8da7639aecaf257c1dceb8ba8c80", ("val2017",)),
        Archive(f"{COCO}/zips/train2017.zip", "cced6f7f71b7629ddf16f17bbcfab6b2", ("train2017",)),
    ],
}


def fetch(archive: Archive, folder: Path, mirror: str | None, progress_bar: Counting) -> bool:
    """Returns False if it was all there. A folder appears only when it is whole, and is never replaced."""
    wanted = {inner: folder / PurePosixPath(inner).name for inner in archive.folders}
    file, unpacked, ours = (folder / WORK / f"{archive.name}{ending}" for ending in ("", ".unpacked", ".fetched"))
    if (there := [target for target in wanted.values() if any(target.glob("*"))]) and not ours.exists():
        raise RequestError(f"{there[0]} holds files that are not from {archive.name}. Give another folder.")
    if not (wanted := {inner: target for inner, target in wanted.items() if target not in there}):
        return False
    file.parent.mkdir(parents=True, exist_ok=True)
    if not file.exists() or checksum_of(file, "md5") != archive.md5:
        url = urllib.parse.quote(f"{mirror.rstrip('/')}/{archive.name}", safe=":/%@[]") if mirror else archive.url
        _download(url, file, progress_bar)
        if checksum_of(file, "md5") != archive.md5:
            file.unlink()
            raise RequestError(
                f"{url} does not have its published checksum, and was removed. Try again, or a --mirror."
            )
    shutil.rmtree(unpacked, ignore_errors=True)
    for name, content in _files_in(file):
        if (path := PurePosixPath(name)).is_absolute() or ".." in path.parts:
            raise RequestError(f"{file} holds {name}, which would land outside {folder}. It was not unpacked.")
        (unpacked / path).parent.mkdir(parents=True, exist_ok=True)
        with content, (unpacked / path).open("wb") as out:
            shutil.copyfileobj(content, out)
    ours.touch()
    for inner, target in wanted.items():
        (unpacked / inner).rename(target)
    shutil.rmtree(unpacked)
    file.unlink()
    return True


def _download(url: str, file: Path, progress_bar: Counting) -> None:
    """Goes on from what `file` holds, for as long as the tries get further."""
    file.touch()
    furthest, fruitless = file.stat().st_size, 0
    while True:
        try:
            return _download_rest(url, file, progress_bar)
        except urllib.error.HTTPError as error:
            if error.code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return  # nothing is missing, so the checksum decides
            problem, fruitless = f"{error.code} {error.reason}", fruitless + TRIES * (error.code < 500)
        except (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError) as error:
            problem = str(getattr(error, "reason", error))
        furthest, fruitless = (size, 0) if (size := file.stat().st_size) > furthest else (furthest, fruitless + 1)
        if fruitless >= TRIES:
            raise RequestError(
                f"{url} could not be downloaded: {problem}. The same command continues it. "
                f"Or give a --mirror, or put the file at {file} yourself."
            )


def _download_rest(url: str, file: Path, progress_bar: Counting) -> None:
    request = urllib.request.Request(url, headers={"Range": f"bytes={file.stat().st_size}-"})
    with urllib.request.urlopen(request, timeout=TIMEOUT) as response:
        continued = response.status == http.HTTPStatus.PARTIAL_CONTENT
        left = int(response.headers.get("Content-Length", 0))
        with (
            file.open("ab" if continued else "wb") as out,
            progress_bar(f"{file.name}, MB", left // PIECE + 1) as advance,
        ):
            while piece := response.read(PIECE):
                left -= out.write(piece)
                advance(1)
    if left > 0:
        raise ConnectionError("the connection was closed early")


def _files_in(archive: Path) -> Iterator[tuple[str, IO[bytes]]]:
    """Only plain files, and only their content: no links, devices, owners or modes."""
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            yield from ((entry.filename, zipped.open(entry)) for entry in zipped.infolist() if not entry.is_dir())
        return
    with tarfile.open(archive) as tar:
        for member in tar:
            if member.isfile() and (content := tar.extractfile(member)):
                yield member.name, content
