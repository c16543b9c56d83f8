"""Downloading, checking and unpacking a public data set."""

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

# A progress bar is opened with a label and a total, and yields a function that advances it.
ProgressBar = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]
CHUNK_BYTES, TIMEOUT_SECONDS, MAX_STALLED_TRIES = 2**20, 60, 3
ARCHIVE_FOLDER = ".archives"


@dataclass(frozen=True)
class Archive:
    """One downloadable file of a data set."""

    url: str
    md5: str  # MD5 is the only checksum that these data sets publish.
    folders: tuple[str, ...]  # The folders to take from the archive. Each keeps only the last part of its path.

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


def _imagenette_archives(name: str, md5: str) -> list[Archive]:
    return [Archive(f"https://s3.amazonaws.com/fast-ai-imageclas/{name}.tgz", md5, (f"{name}/train", f"{name}/val"))]


COCO_URL = "https://s3.amazonaws.com/images.cocodataset.org"
DATA_SETS = {
    "imagenette": _imagenette_archives("imagenette2", "fe2fc210e6bb7c5664d602c3cd71e612"),
    "imagenette-320": _imagenette_archives("imagenette2-320", "3df6f0d01a2c9592104656642f5e78a3"),
    "imagenette-160": _imagenette_archives("imagenette2-160", "e793b78cc4c9e9a4ccc0c1155377a412"),
    "coco": [
        Archive(
            f"{COCO_URL}/annotations/annotations_trainval2017.zip", "f4bbac642086de4f52a3fdda2de5fa2c", ("annotations",)
        ),
        Archive(f"{COCO_URL}/zips/val2017.zip", "442b8da7639aecaf257c1dceb8ba8c80", ("val2017",)),
        Archive(f"{COCO_URL}/zips/train2017.zip", "cced6f7f71b7629ddf16f17bbcfab6b2", ("train2017",)),
    ],
}


def fetch(archive: Archive, folder: Path, mirror: str | None, progress_bar: ProgressBar) -> bool:
    """Download the archive, from `mirror` if given, and unpack it in `folder`. Return False if that was done already.

    Each of the archive's folders appears only when it is complete, and is never replaced.
    """
    targets = {inner: folder / PurePosixPath(inner).name for inner in archive.folders}
    file = folder / ARCHIVE_FOLDER / archive.name
    unpacked, marker = Path(f"{file}.unpacked"), Path(f"{file}.fetched")
    if (present := [target for target in targets.values() if any(target.glob("*"))]) and not marker.exists():
        raise RequestError(f"{present[0]} holds files that are not from {archive.name}. Give another folder.")
    if not (targets := {inner: target for inner, target in targets.items() if target not in present}):
        return False
    file.parent.mkdir(parents=True, exist_ok=True)
    if not file.exists() or checksum_of(file, "md5") != archive.md5:
        url = urllib.parse.quote(f"{mirror.rstrip('/')}/{archive.name}", safe=":/%@[]") if mirror else archive.url
        _download(url, file, progress_bar)
        if checksum_of(file, "md5") != archive.md5:
            file.unlink()
            raise RequestError(f"{url} does not have its published checksum, and was deleted. Retry, or use --mirror.")
    shutil.rmtree(unpacked, ignore_errors=True)
    for name, content in _archive_files(file):
        if (path := PurePosixPath(name)).is_absolute() or ".." in path.parts:
            raise RequestError(f"{file} holds {name}, which would land outside {folder}. It was not unpacked.")
        (unpacked / path).parent.mkdir(parents=True, exist_ok=True)
        with content, (unpacked / path).open("wb") as out:
            shutil.copyfileobj(content, out)
    marker.touch()
    for inner, target in targets.items():
        (unpacked / inner).rename(target)
    shutil.rmtree(unpacked)
    file.unlink()
    return True


def _download(url: str, file: Path, progress_bar: ProgressBar) -> None:
    """Download `url`, continuing after what `file` already holds. Give up after a few tries that get no further."""
    file.touch()
    furthest, stalled = file.stat().st_size, 0
    while True:
        try:
            return _download_remainder(url, file, progress_bar)
        except urllib.error.HTTPError as error:
            if error.code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return  # No bytes are missing, so the checksum decides whether the file is good.
            problem = f"{error.code} {error.reason}"
            if error.code < 500:
                stalled = MAX_STALLED_TRIES  # Only a server's own error can go away on another try.
        except (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError) as error:
            problem = str(getattr(error, "reason", error))
        furthest, stalled = (size, 0) if (size := file.stat().st_size) > furthest else (furthest, stalled + 1)
        if stalled >= MAX_STALLED_TRIES:
            raise RequestError(
                f"{url} could not be downloaded: {problem}. The same command continues the download. "
                f"Or give a --mirror, or put the file at {file} yourself."
            )


def _download_remainder(url: str, file: Path, progress_bar: ProgressBar) -> None:
    """Request the bytes that `file` lacks, once, and append them. If the server ignores the range, start over."""
    request = urllib.request.Request(url, headers={"Range": f"bytes={file.stat().st_size}-"})
    with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
        is_partial = response.status == http.HTTPStatus.PARTIAL_CONTENT
        remaining = int(response.headers.get("Content-Length", 0))
        chunks = remaining // CHUNK_BYTES + 1
        with file.open("ab" if is_partial else "wb") as out, progress_bar(f"{file.name}, MB", chunks) as advance:
            while chunk := response.read(CHUNK_BYTES):
                remaining -= out.write(chunk)
                advance(1)
    if remaining > 0:
        raise ConnectionError("the connection was closed early")


def _archive_files(archive: Path) -> Iterator[tuple[str, IO[bytes]]]:
    """Yield (name, content) for each regular file of a zip or tar. Links, devices, owners and modes are left out."""
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            yield from ((entry.filename, zipped.open(entry)) for entry in zipped.infolist() if not entry.is_dir())
        return
    with tarfile.open(archive) as tar:
        for member in tar:
            if member.isfile() and (content := tar.extractfile(member)):
                yield member.name, content
