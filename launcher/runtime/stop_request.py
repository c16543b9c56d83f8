"""Detecting that the run was asked to stop. Callers act on the request only after all ranks have agreed on a step."""

import signal
import time
from pathlib import Path

POLL_SECONDS = 0.2


class Stopped(Exception):
    """Raised when the ranks agree to stop before the training loop has begun."""


class StopRequest:
    """A flag that is set once this process gets SIGINT or SIGTERM, or once one of `files` exists.

    Only rank 0 is given `files`. It runs on the node of the supervisor, so it sees the supervisor's files at once.
    """

    def __init__(self, files: list[Path]) -> None:
        self._files, self._next_poll_at, self._requested = files, 0.0, False
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, frame: setattr(self, "_requested", True))

    def is_set(self) -> bool:
        """Return whether this rank was asked to stop. The files are checked at most once every `POLL_SECONDS`."""
        if (now := time.monotonic()) >= self._next_poll_at:
            self._next_poll_at = now + POLL_SECONDS
            if any(file.exists() for file in self._files):
                self._requested = True
        return self._requested
