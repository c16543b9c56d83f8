"""Writing a pack, shard by shard, so that an interrupted one continues."""

import fcntl
import hashlib
import os
import tarfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from launcher.data.decode import UNREADABLE, why_unreadable
from launcher.data.pack.encoder import recoded
from launcher.data.pack.originals import Listing, Original
from launcher.data.pack.reader import ROW
from launcher.errors import RequestError
from launcher.runs import files
from launcher.spec.pack import MANIFEST, UNFINISHED, Encoding, Pack, Part, Split, open_pack, read_manifest

LOCK = ".lock"
Samples = Iterator[tuple[Original, bytes]]


def write_pack(
    listings: dict[str, Listing],
    folder: Path,
    encoding: Encoding,
    shard_bytes: int,
    workers: int,
    advance: Callable[[int], None],
    notice: Callable[[str], None],
) -> Pack:
    names = "\0".join(f"{split}/{image.name}" for split in listings for image in listings[split].images)
    splits = {split: Split(classes=listing.classes) for split, listing in listings.items()}
    wanted = Pack(encoding=encoding, listing=hashlib.sha256(os.fsencode(names)).hexdigest(), splits=splits)
    with _alone_in(folder), ThreadPoolExecutor(workers) as pool:
        pack = _so_far(folder, wanted)
        if (folder / MANIFEST).exists():
            notice(f"{folder} is packed already, from images of these names. If their content has changed, remove it.")
            return open_pack(folder)
        files.replace_file(folder / UNFINISHED, _as_json(pack))
        if done := sum(shard.samples for split in pack.splits.values() for shard in split.shards):
            notice(f"Continuing after {done} images.")
            advance(done)
        for name, split in pack.splits.items():
            images, index = listings[name].images, folder / f"{name}.index"
            done = sum(shard.samples for shard in split.shards)
            samples = _prepared(images[done:], encoding if name == "train" else Encoding(), pool, workers, notice)
            with index.open("ab") as rows:
                rows.truncate(done * ROW.itemsize)
                while done < len(images):
                    file = folder / f"{name}-{len(split.shards):05}.tar"
                    shard, new_rows = _write_shard(file, samples, split.classes, shard_bytes, advance)
                    rows.write(new_rows)
                    rows.flush()
                    os.fsync(rows.fileno())
                    split.shards.append(shard)
                    done += shard.samples
                    files.replace_file(folder / UNFINISHED, _as_json(pack))
            split.index = Part(
                file=index.name, bytes=done * ROW.itemsize, sha256=files.checksum_of(index), samples=done
            )
        files.replace_file(folder / UNFINISHED, _as_json(pack))
        (folder / UNFINISHED).rename(folder / MANIFEST)
    return pack


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    held = {entry.name for entry in folder.glob("[!.]*")} - {"lost+found"}
    if held and not held & {MANIFEST, UNFINISHED}:
        raise RequestError(f"{folder} holds other files. Give a new or empty folder.")
    with (folder / LOCK).open("a") as lock:
        with suppress(OSError):  # Lustre can be mounted without locks
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise RequestError(f"Another `data pack` is writing {folder}. Wait for it.") from None
        yield


def _so_far(folder: Path, wanted: Pack) -> Pack:
    file = next((folder / name for name in (MANIFEST, UNFINISHED) if (folder / name).exists()), None)
    pack = read_manifest(file) if file else wanted
    if pack.listing != wanted.listing or pack.encoding != wanted.encoding:
        other = "other images" if pack.listing != wanted.listing else f"other options ({pack.encoding})"
        raise RequestError(f"{folder} was packed with {other}. Give another folder, or remove it.")
    return pack


def _as_json(pack: Pack) -> bytes:
    return files.as_json(pack.model_dump()).encode()


def _prepared(
    images: list[Original], encoding: Encoding, pool: ThreadPoolExecutor, workers: int, notice: Callable[[str], None]
) -> Samples:
    """In order, with a few in the making. Threads will do: reading and the codecs release the interpreter."""

    def prepare(image: Original) -> tuple[Original, bytes]:
        try:
            content = image.read()
        except OSError as error:
            raise RequestError(f"{image.file}: {error.strerror}. Repair it; the same command then continues.") from None
        try:
            return image, recoded(content, encoding)
        except UNREADABLE as error:
            notice(f"{image.name} is unreadable ({why_unreadable(error)}). It is packed as it is; a run replaces it.")
            return image, content

    making: deque[Future[tuple[Original, bytes]]] = deque()
    for image in images:
        making.append(pool.submit(prepare, image))
        if len(making) > 4 * workers:
            yield making.popleft().result()
    yield from (future.result() for future in making)


def _write_shard(
    path: Path, samples: Samples, classes: list[str], most: int, advance: Callable[[int], None]
) -> tuple[Part, bytes]:
    """It counts only once the manifest names it."""
    label_of, digest, rows = {name: label for label, name in enumerate(classes)}, hashlib.sha256(), []
    with path.open("wb", buffering=2**22) as file:

        def write(content: bytes) -> None:
            file.write(content)
            digest.update(content)

        for image, content in samples:
            header = tarfile.TarInfo(image.name)
            header.size = len(content)
            write(header.tobuf(tarfile.GNU_FORMAT))
            rows.append((file.tell(), len(content), label_of[image.folder]))
            write(content)
            write(bytes(-len(content) % tarfile.BLOCKSIZE))
            advance(1)
            if file.tell() >= most:
                break
        write(bytes(2 * tarfile.BLOCKSIZE))
        file.flush()
        os.fsync(file.fileno())
        shard = Part(file=path.name, bytes=file.tell(), sha256=digest.hexdigest(), samples=len(rows))
    return shard, np.array(rows, ROW).tobytes()
