"""The records in which a rank reports its failure, so that the supervisor never has to parse a message of ours.

A rank that knows why it failed writes a `Failure` to its failure file. rank.sh then prints one JSON line that holds
the rank's exit status and that record, because NFS can hide the file from the supervisor's node for a minute.
"""

import json
import signal
from contextlib import suppress
from dataclasses import asdict, dataclass

from launcher.errors import Cause
from launcher.runs import files
from launcher.runs.directory import Attempt
from launcher.runs.failures import old_releases

MAX_MESSAGE_LENGTH = 500  # srun splits a line of over 1,024 bytes, and other ranks' lines can get in between


@dataclass(frozen=True)
class Failure:
    message: str
    cause: Cause | None = None  # if it is None or `exception`, the log patterns may find a more exact one
    step: int | None = None  # the number of completed steps, for an unexpected exception in the trainer

    def __str__(self) -> str:
        return self.message if self.step is None else f"After step {self.step}: {self.message}"


@dataclass(frozen=True)
class RankExit:
    """What rank.sh reports when its rank exits with a status other than 0."""

    rank: int
    host: str
    status: int  # negative for a signal
    last_line: str  # of the rank's log
    failure: Failure | None = None


def write_failure(attempt: Attempt, rank: int, failure: Failure) -> None:
    record = asdict(failure) | {"message": failure.message[:MAX_MESSAGE_LENGTH]}
    with suppress(OSError):  # the disk may be full, which the supervisor finds out by itself
        attempt.failure_file(rank).write_text(json.dumps(record, ensure_ascii=False), "utf-8", errors="replace")


def read_failure(attempt: Attempt, rank: int, log: list[str]) -> Failure | None:
    """Return the failure that `rank` recorded, if any. `log` is the end of its log, where older releases put it."""
    record = files.read_record(attempt.failure_file(rank)) or old_releases.failure_in(log[-1] if log else "")
    return Failure(**record) if record else None


def parse_rank_exit(line: str) -> RankExit | None:
    """Read a line of the starter's output. Return None unless rank.sh printed it."""
    try:
        # The starter may put a label in front. Not strict: rank.sh leaves a log line's control characters as they are.
        record = json.loads(line[line.index('{"rank": ') :], strict=False)
    except ValueError:
        record = old_releases.rank_exit_in(line)
    if not record:
        return None
    status, failure = record["status"], Failure(**record["failure"]) if record.get("failure") else None
    if 0 < status - 128 < signal.NSIG:  # a shell reports signal N as 128 + N
        status = 128 - status
    return RankExit(record["rank"], record["host"], status, str(failure or record["last_line"].strip()), failure)
