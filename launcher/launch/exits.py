"""How the ranks of an attempt ended, from what rank.sh reports."""

import re
import signal
from dataclasses import dataclass

REPORT = re.compile(rb"rank (\d+) on (\S+) ended with status (\d+)")


@dataclass(frozen=True)
class Exit:
    status: int  # negative for a signal
    rank: int | None = None
    host: str | None = None

    def __str__(self) -> str:
        who = "the starter of the ranks" if self.rank is None else f"rank {self.rank} on {self.host}"
        if self.status >= 0:
            return f"{who} exited with status {self.status}"
        return f"{who} was killed by signal {-self.status} ({signal.strsignal(-self.status)})"


def reported(lines: list[bytes]) -> list[Exit]:
    exits = []
    for match in filter(None, map(REPORT.search, lines)):
        status = int(match[3])
        by_signal = 0 < status - 128 < signal.NSIG  # as a shell reports it
        exits.append(Exit(128 - status if by_signal else status, int(match[1]), match[2].decode()))
    return exits
