"""In training, the next readable sample takes the place of one that cannot be read."""

from collections.abc import Callable
from dataclasses import dataclass

from launcher.data.decode import UNREADABLE, why_unreadable


@dataclass(frozen=True)
class Substitutes:
    name: Callable[[int], str]
    count: int
    limit: int
    unreadable: dict[str, str]  # filled with each file's name, and what is wrong with it

    def load(self, first: int, attempt: Callable[[int], None]) -> None:
        """Gives up past the limit, at which the run ends before the batch is learned from."""
        for ahead in range(self.count):
            index = (first + ahead) % self.count
            try:
                return attempt(index)
            except UNREADABLE as error:
                self.unreadable[self.name(index)] = why_unreadable(error)
                if len(self.unreadable) > self.limit:
                    return None
        return None
