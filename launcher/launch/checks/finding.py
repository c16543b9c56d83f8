"""One result of a check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """One line of the output of `launcher check`. An `error` stops a submission, and a `warning` is only shown."""

    topic: str  # what was checked, such as `data` or `image`
    level: Literal["ok", "warning", "error"]
    message: str
