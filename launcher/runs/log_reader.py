"""Reading a log of any size in chunks, while it grows."""

import os
from collections.abc import Iterator
from pathlib import Path

from launcher.runs.files import CUT_MARK

CHUNK_BYTES = 2**20
LONG_LINE_BYTES, KEPT_BYTES = 2**16, 2**10  # Of a longer line among the last lines, only about `KEPT_BYTES` are read.


def as_last_drawn(line: bytes) -> bytes:
    """Return what a line ends up showing. A progress bar redraws its line after each carriage return."""
    return line.rstrip(b"\r").rpartition(b"\r")[2]


class LogReader:
    """Reads one log and puts `label` in front of each line, starting at the `last_lines` lines (None: all lines).

    A progress bar can make one line of any size, so a very long line among the `last_lines` is cut to its end.
    """

    def __init__(self, path: Path, label: bytes, last_lines: int | None) -> None:
        self._path, self._label, self._mid_line = path, label, False
        self._offset = 0 if last_lines is None else _offset_of_last_lines(path, last_lines)
        self._cut_before = 0 if last_lines is None else path.stat().st_size

    def read_new(self, whole_lines: bool) -> Iterator[bytes]:
        """Yield what the log has gained since the previous call.

        A labelled log is printed among other logs, whose lines must not break into its own. So with `whole_lines` its
        unfinished last line is held back, and without `whole_lines` that line is given a newline.
        """
        # The file is opened on every call, because NFS shows another node's writes only after a new open.
        with self._path.open("rb") as file:
            for lines in self._read_last_lines(file.fileno()):
                yield self._add_labels(lines) if self._label else lines
            while chunk := os.pread(file.fileno(), CHUNK_BYTES, self._offset):
                if whole_lines and self._label and len(chunk) < CHUNK_BYTES:
                    chunk = chunk[: chunk.rfind(b"\n") + 1]
                if not chunk:
                    return
                self._offset += len(chunk)
                yield self._add_labels(chunk) if self._label else chunk
        if self._mid_line and not whole_lines:
            self._mid_line = False
            yield b"\n"

    def _read_last_lines(self, descriptor: int) -> Iterator[bytes]:
        """Yield the lines that the log had when it was opened, cutting long ones. Keep back a short unfinished line."""
        while self._offset < self._cut_before:
            chunk = os.pread(descriptor, LONG_LINE_BYTES, self._offset)
            if whole := chunk[: chunk.rfind(b"\n") + 1]:
                self._offset += len(whole)
                yield whole
            elif len(chunk) < LONG_LINE_BYTES:
                self._cut_before = 0
            else:
                while (chunk := os.pread(descriptor, CHUNK_BYTES, self._offset)) and b"\n" not in chunk:
                    self._offset += len(chunk)
                self._offset += max(0, chunk.find(b"\n"))
                yield CUT_MARK + as_last_drawn(os.pread(descriptor, KEPT_BYTES, self._offset - KEPT_BYTES))

    def _add_labels(self, chunk: bytes) -> bytes:
        first_label = b"" if self._mid_line else self._label
        self._mid_line = not chunk.endswith(b"\n")
        return first_label + chunk[:-1].replace(b"\n", b"\n" + self._label) + chunk[-1:]


def _offset_of_last_lines(path: Path, lines: int) -> int:
    """Return the byte offset at which the last `lines` lines of the file begin."""
    end = path.stat().st_size
    if not lines:
        return end
    end -= 1  # A newline in the last byte starts no line.
    with path.open("rb") as file:
        while end > 0:
            start = max(0, end - CHUNK_BYTES)
            chunk = os.pread(file.fileno(), end - start, start)
            if (count := chunk.count(b"\n")) >= lines:
                return start + len(chunk.rsplit(b"\n", lines)[0]) + 1
            lines, end = lines - count, start
    return 0
