"""Where labelled images come from."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Source(Protocol):
    """Rank 0 makes one and sends it to the others, so it must pickle, and be small."""

    labels: NDArray[np.int32]

    def name(self, index: int) -> str:
        """For messages."""

    def read(self, index: int) -> bytes:
        """The encoded image."""
