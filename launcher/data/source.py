"""Where samples come from."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Files(Protocol):
    """Rank 0 makes one and sends it to the others, so it must pickle, and be small."""

    def name(self, index: int) -> str:
        """For messages."""

    def read(self, index: int) -> bytes:
        """The file's content."""


class Source(Files, Protocol):
    labels: NDArray[np.int32]
