"""How the run directory's files are written, so that a reader or a crash never meets half of one."""

import errno
import hashlib
import json
import math
import os
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

Record = dict[str, Any]
TAIL_BYTES = 2**16


def scratch_beside(path: Path) -> Path:
    """A hidden name to build `path` under, on the same file system."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def write_file(path: Path, content: bytes, durable: bool = True) -> None:
    with path.open("wb") as file:
        file.write(content)
        if durable:
            file.flush()
            os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Make its entries survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems refuse, and have no need
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_file(path: Path, content: bytes, durable: bool = True) -> None:
    scratch = scratch_beside(path)
    try:
        write_file(scratch, content, durable)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def is_full(folder: Path) -> bool:
    """By trying, since a quota does not show as used space."""
    scratch = scratch_beside(folder / "room")
    try:
        write_file(scratch, bytes(2**16))
    except OSError as error:
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    finally:
        with suppress(OSError):
            scratch.unlink()
    return False


def replace_link(link: Path, target: str) -> None:
    scratch = scratch_beside(link)
    scratch.symlink_to(target)
    scratch.replace(link)


def checksum_of(path: Path, algorithm: str = "sha256") -> str:
    digest = hashlib.new(algorithm, usedforsecurity=False)
    with path.open("rb") as file:
        while chunk := file.read(2**23):
            digest.update(chunk)
    return digest.hexdigest()


def as_json(record: Record) -> str:
    """One line of strict JSON, in which a non-finite number is null."""
    finite = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in record.items()}
    return json.dumps(finite, allow_nan=False)


def replace_records(path: Path, records: Iterable[Record], durable: bool = True) -> None:
    replace_file(path, "".join(f"{as_json(record)}\n" for record in records).encode(), durable)


def append_record(path: Path, record: Record) -> None:
    with path.open("ab+", buffering=0) as file:
        size = file.tell()
        torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
        file.write(b"\n" * torn + as_json(record).encode() + b"\n")


def parse_records(lines: Iterable[bytes]) -> list[Record]:
    records = []
    for line in lines:
        try:
            records.append(json.loads(line))
        except ValueError:
            continue  # torn by a writer that was killed
    return [record for record in records if isinstance(record, dict)]


def read_records(path: Path) -> list[Record]:
    try:
        return parse_records(path.read_bytes().splitlines())
    except FileNotFoundError:
        return []


def read_record(path: Path) -> Record:
    """The one record of a file, or an empty one if it has not been written."""
    return next(iter(read_records(path)), {})


def last_lines(path: Path) -> list[str]:
    """Those in the last TAIL_BYTES, however large the file."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
            return file.read(TAIL_BYTES).decode(errors="replace").splitlines()
    except FileNotFoundError:
        return []


class Tail:
    """The whole lines that a file gains. If it is replaced, it is read from its start again."""

    def __init__(self, path: Path) -> None:
        self.path, self._inode, self._offset = path, -1, 0

    def new_lines(self) -> list[bytes]:
        try:
            with self.path.open("rb") as file:
                if (inode := os.fstat(file.fileno()).st_ino) != self._inode:
                    self._inode, self._offset = inode, 0
                file.seek(self._offset)
                gained = file.read()
        except OSError:  # not there yet, or on NFS replaced under us
            return []
        whole = gained[: gained.rfind(b"\n") + 1]
        self._offset += len(whole)
        return whole.split(b"\n")[:-1]
