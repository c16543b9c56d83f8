"""Reading and writing the run directory's files, so that neither a reader nor a crash meets a half-written file."""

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

from launcher.errors import RequestError

Record = dict[str, Any]  # one JSON object, which is stored as one line
TAIL_BYTES = 2**16


def temporary_sibling(path: Path) -> Path:
    """Return a unique hidden path in the same folder, in which to build `path` before an atomic rename."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def write_file(path: Path, content: bytes, durable: bool = True) -> None:
    """Write `content` in place. With `durable`, wait until it has reached the disk."""
    with path.open("wb") as file:
        file.write(content)
        if durable:
            file.flush()
            os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Flush the folder's list of entries to disk, so that new and renamed files survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):  # Some network file systems refuse this call, and do not need it.
        os.fsync(descriptor)
    os.close(descriptor)


def replace_file(path: Path, content: bytes, durable: bool = True) -> None:
    """Create or replace the file atomically. With `durable`, its content reaches the disk before the rename."""
    scratch = temporary_sibling(path)
    try:
        write_file(scratch, content, durable)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def is_full(folder: Path) -> bool:
    """Return whether the folder's disk or quota is full. This tries a write, as free space does not show a quota."""
    scratch = temporary_sibling(folder / "room")
    try:
        write_file(scratch, bytes(2**16))
    except OSError as error:
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    finally:
        with suppress(OSError):
            scratch.unlink()
    return False


def replace_link(link: Path, target: str) -> None:
    """Create or replace the symbolic link atomically."""
    scratch = temporary_sibling(link)
    scratch.symlink_to(target)
    scratch.replace(link)


def checksum_of(path: Path, algorithm: str = "sha256") -> str:
    digest = hashlib.new(algorithm, usedforsecurity=False)
    with path.open("rb") as file:
        while chunk := file.read(2**23):
            digest.update(chunk)
    return digest.hexdigest()


def as_json(record: Record) -> str:
    """Return `record` as one line of strict JSON, in which a non-finite number is null."""
    finite = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in record.items()}
    return json.dumps(finite, allow_nan=False)


def replace_records(path: Path, records: Iterable[Record], durable: bool = True) -> None:
    """Create or replace the file atomically, with one line of JSON for each record."""
    replace_file(path, "".join(f"{as_json(record)}\n" for record in records).encode(), durable)


def append_record(path: Path, record: Record) -> None:
    """Append `record` as a line of JSON. If a killed writer left an unfinished line, end that line first."""
    with path.open("ab+", buffering=0) as file:
        size = file.tell()
        ends_mid_line = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
        file.write((b"\n" if ends_mid_line else b"") + as_json(record).encode() + b"\n")


def parse_records(lines: Iterable[bytes]) -> list[Record]:
    """Return the JSON objects in `lines`, skipping every line that is not one."""
    records = []
    for line in lines:
        with suppress(ValueError):  # A writer that was killed leaves half a line.
            records.append(json.loads(line))
    return [record for record in records if isinstance(record, dict)]


def read_records(path: Path) -> list[Record]:
    """Return the records of a JSON-lines file, or an empty list if the file does not exist."""
    try:
        return parse_records(path.read_bytes().splitlines())
    except FileNotFoundError:
        return []


def read_record(path: Path) -> Record:
    """Return the first record of a file, or an empty record if the file has not been written."""
    return next(iter(read_records(path)), {})


def check_format(path: Path, supported: int) -> None:
    """Raise a `RequestError` unless the record in the file has the `supported` version in its `format` field."""
    if (version := read_record(path).get("format")) != supported:
        raise RequestError(f"{path} has format {version}, but this release reads {supported}. Upgrade launcher.")


def last_lines(path: Path) -> list[str]:
    """Return the lines in the last `TAIL_BYTES` of the file, or an empty list if the file does not exist."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
            return file.read(TAIL_BYTES).decode(errors="replace").splitlines()
    except FileNotFoundError:
        return []


class Tail:
    """Follows a growing file, like `tail -F`. If the file is replaced, it is read from its start again."""

    def __init__(self, path: Path) -> None:
        self.path, self._inode, self._offset = path, -1, 0

    def new_lines(self) -> list[bytes]:
        """Return the complete lines that the file has gained since the previous call."""
        try:
            with self.path.open("rb") as file:
                if (inode := os.fstat(file.fileno()).st_ino) != self._inode:
                    self._inode, self._offset = inode, 0
                file.seek(self._offset)
                new_bytes = file.read()
        except OSError:  # The file does not exist yet, or another NFS client has just replaced it.
            return []
        complete = new_bytes[: new_bytes.rfind(b"\n") + 1]
        self._offset += len(complete)
        return complete.split(b"\n")[:-1]
