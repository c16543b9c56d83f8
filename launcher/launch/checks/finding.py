"""One result of a check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    topic: str
    level: Literal["ok", "warning", "error"]
    message: str
