"""Noticing that the run should stop. Nothing is done about it here: the ranks first agree on a step."""

import signal
import time
from pathlib import Path

LOOK_SECONDS = 0.2


class Stopped(Exception):
    """The ranks have agreed to stop, before the loop has begun."""


class StopRequest:
    def __init__(self, files: list[Path]) -> None:
        """Only rank 0 is given `files`: it shares the supervisor's node, so it sees them at once."""
        self._files, self._look_at, self._set = files, 0.0, False
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, frame: setattr(self, "_set", True))

    def is_set(self) -> bool:
        if (now := time.monotonic()) >= self._look_at:
            self._look_at = now + LOOK_SECONDS
            if any(file.exists() for file in self._files):
                self._set = True
        return self._set
