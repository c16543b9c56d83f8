"""Reading and writing the run directory's files, so that neither a reader nor a crash meets a half-written file."""

import errno
import hashlib
import itertools
import json
import math
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic_core import from_json

Record = dict[str, Any]  # one JSON object, which is stored as one line
TAIL_BYTES, CHUNK_BYTES, FLOOD_BYTES, MAX_LINE_BYTES = 2**16, 2**16, 2**18, 2**22
CUT_MARK = b"[...] "  # stands for the start of a line that was too long to keep


def temporary_sibling(path: Path) -> Path:
    """Return a unique hidden path in the same folder, in which to build `path` before an atomic rename."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def write_file(path: Path, content: bytes | Iterator[bytes], durable: bool = True) -> None:
    """Write `content` in place. With `durable`, wait until it has reached the disk."""
    with path.open("wb") as file:
        file.writelines(content if isinstance(content, Iterator) else [content])
        if durable:
            file.flush()
            os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Flush the folder's list of entries to disk, so that new and renamed files survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):  # Some network file systems refuse this call, and do not need it.
        os.fsync(descriptor)
    os.close(descriptor)


def replace_file(path: Path, content: bytes | Iterator[bytes], durable: bool = True) -> None:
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


def may_exist(path: Path) -> bool:
    """Return whether anything is at `path`, or could be because the user may not look."""
    try:
        path.lstat()
    except (OSError, ValueError) as error:
        return isinstance(error, PermissionError)
    return True


class _LineSplitter:
    """Splits chunks of a file into lines. A line of over `MAX_LINE_BYTES` loses its start, so memory stays bounded."""

    def __init__(self) -> None:
        self.unfinished = bytearray()

    def split(self, chunk: bytes) -> list[bytes]:
        """Return the lines that `chunk` completes, without their newlines."""
        *lines, rest = chunk.split(b"\n")
        if lines:
            lines[0], self.unfinished = bytes(self.unfinished) + lines[0], bytearray()
        self.unfinished += rest
        if len(self.unfinished) > MAX_LINE_BYTES:
            self.unfinished = bytearray(CUT_MARK + self.unfinished[-TAIL_BYTES:])
        return lines


def read_lines(path: Path, containing: Sequence[bytes] = ()) -> Iterator[bytes]:
    """Yield the lines of a file that are not empty, without their newlines, or nothing if the file does not exist.

    With `containing`, yield only the lines that hold one of those texts.
    """
    wanted = re.compile(b"|".join(map(re.escape, containing))).search if containing else None
    with suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
        splitter = _LineSplitter()
        while chunk := file.read(CHUNK_BYTES):
            yield from filter(wanted, splitter.split(chunk))
        yield from filter(wanted, splitter.split(b"\n"))


def parse_record(text: bytes) -> Record | None:
    """Return the JSON object in `text`, or None if it holds none, as after a writer was killed in mid-line."""
    try:
        try:
            record = from_json(text)  # This is several times as fast as `json.loads`.
        except ValueError:  # It refuses the surrogates with which Python spells a file name that is not UTF-8.
            record = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def parse_records(lines: Iterable[bytes]) -> Iterator[Record]:
    """Yield the JSON objects in `lines`, skipping every line that is not one or is an empty one."""
    return filter(None, map(parse_record, lines))


def read_records(path: Path) -> list[Record]:
    """Return the records of a JSON-lines file, or an empty list if the file does not exist."""
    return list(parse_records(read_lines(path)))


def read_record(path: Path) -> Record:
    """Return the first record of a file unchecked, or an empty record if there is none. See also `records.read`."""
    try:
        return next(parse_records(read_lines(path)), {})
    except (IsADirectoryError, PermissionError):
        return {}


def last_lines(path: Path) -> list[str]:
    """Return the lines in the last `TAIL_BYTES` of the file, or an empty list if the file cannot be opened."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
            return file.read(TAIL_BYTES).decode(errors="replace").splitlines()
    except (FileNotFoundError, IsADirectoryError, PermissionError):
        return []


class Tail:
    """Follows a growing file, like `tail -F`. If the file is replaced, it is read from its start again."""

    def __init__(self, path: Path) -> None:
        self.path, self._inode, self._offset, self._splitter = path, -1, 0, _LineSplitter()

    @property
    def unfinished_line(self) -> bytes:
        """What has been read after the last newline."""
        return bytes(self._splitter.unfinished)

    def new_batches(self) -> Iterator[list[bytes]]:
        """Yield the complete lines that the file has gained since the previous call, one chunk's worth at a time."""
        # The file may not exist yet, or another NFS client may just have replaced it.
        with suppress(OSError), self.path.open("rb", buffering=0) as file:
            stat = os.fstat(file.fileno())
            if stat.st_ino != self._inode:
                self._inode, self._offset, self._splitter = stat.st_ino, 0, _LineSplitter()
            # Reading stops at the present size, or a fast writer could keep the caller here for ever.
            while self._offset < stat.st_size and (chunk := os.pread(file.fileno(), CHUNK_BYTES, self._offset)):
                self._offset += len(chunk)
                if lines := self._splitter.split(chunk):
                    yield lines

    def new_records(self) -> Iterator[Record]:
        """Yield the records that the file has gained since the previous call."""
        return parse_records(itertools.chain.from_iterable(self.new_batches()))

    def new_lines(self) -> list[bytes]:
        """Return the complete lines that the file has gained since the previous call.

        Of a flood, only the lines that hold the start of a JSON object are kept after the first `FLOOD_BYTES`.
        """
        kept: list[bytes] = []
        size = 0
        for lines in self.new_batches():
            text = b"\n".join(lines)
            if size < FLOOD_BYTES:
                kept += lines
            elif b'{"' in text:
                kept += [line for line in lines if b'{"' in line]
            size += len(text) + 1
        return kept
