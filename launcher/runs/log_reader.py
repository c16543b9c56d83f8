"""Reading a log of any size, a piece at a time, as it grows."""

import os
from collections.abc import Iterator
from pathlib import Path

PIECE = 2**20


class LogReader:
    def __init__(self, path: Path, label: bytes, last_lines: int | None) -> None:
        self._path, self._label, self._in_a_line = path, label, False
        self._offset = 0 if last_lines is None else _start_of_last(path, last_lines)

    def news(self, whole_lines: bool) -> Iterator[bytes]:
        """With `whole_lines`, a line that is still being written waits, if others could break into it."""
        # Opened each time: NFS shows another node's writes only to a new open.
        with self._path.open("rb") as file:
            while piece := os.pread(file.fileno(), PIECE, self._offset):
                if whole_lines and self._label and len(piece) < PIECE:
                    piece = piece[: piece.rfind(b"\n") + 1]
                if not piece:
                    return
                self._offset += len(piece)
                yield self._labelled(piece) if self._label else piece
        if self._in_a_line and not whole_lines:
            self._in_a_line = False
            yield b"\n"

    def _labelled(self, piece: bytes) -> bytes:
        start, self._in_a_line = b"" if self._in_a_line else self._label, not piece.endswith(b"\n")
        return start + piece[:-1].replace(b"\n", b"\n" + self._label) + piece[-1:]


def _start_of_last(path: Path, lines: int) -> int:
    end = path.stat().st_size
    if not lines:
        return end
    end -= 1  # a newline there starts no line
    with path.open("rb") as file:
        while end > 0:
            start = max(0, end - PIECE)
            piece = os.pread(file.fileno(), end - start, start)
            if (count := piece.count(b"\n")) >= lines:
                return start + len(piece.rsplit(b"\n", lines)[0]) + 1
            lines, end = lines - count, start
    return 0
