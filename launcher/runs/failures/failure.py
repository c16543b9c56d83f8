"""The records in which a rank reports its failure, so that the supervisor never has to parse a message of ours.

A rank that knows why it failed writes a `Failure` to its failure file. rank.sh then prints one JSON line that holds
the rank's exit status and that record, because NFS can hide the file from the supervisor's node for a minute.
"""

import json
import re
import signal
from contextlib import suppress
from dataclasses import asdict, dataclass

from launcher.errors import Cause
from launcher.runs import files, records
from launcher.runs.directory import Attempt
from launcher.runs.failures import old_releases

MAX_MESSAGE_BYTES = 500  # srun splits a line of over 1,024 bytes, and other ranks' lines can get in between.
REPORT_START = re.compile(r'\{"rank": \d+, "host": "[^"]*", "status": \d+')
TERM_NOTICE = '{"received": "TERM"}'  # the record that term_notice.sh prints


@dataclass(frozen=True)
class Failure:
    """Why a rank failed, in its own words. These are the fields of its `rank-R.failure.json`."""

    message: str  # for the user
    cause: Cause | None = None  # if it is None or `exception`, the log patterns may find a more exact one
    step: int | None = None  # the number of completed steps, for an unexpected exception in the trainer

    @classmethod
    def from_record(cls, record: files.Record | None) -> "Failure | None":
        if not (record and records.fits(record, records.FAILURE)):
            return None
        return cls(record["message"], record.get("cause"), record.get("step"))

    def __str__(self) -> str:
        return self.message if self.step is None else f"After step {self.step}: {self.message}"


@dataclass(frozen=True)
class RankExit:
    """What rank.sh reports when its rank exits."""

    rank: int
    host: str | None
    status: int  # the rank's exit status, which is negative for a signal
    last_line: str  # the text of `failure` if there is one, or else the last line of the rank's log
    failure: Failure | None = None


def write_failure(attempt: Attempt, rank: int, failure: Failure) -> None:
    """Write the failure file of `rank`, with the message shortened so that rank.sh can relay it in one line."""
    record = asdict(failure) | {
        "message": failure.message.encode(errors="replace")[:MAX_MESSAGE_BYTES].decode(errors="ignore")
    }
    with suppress(OSError):  # The disk may be full, which the supervisor finds out by itself.
        attempt.failure_file(rank).write_text(json.dumps(record, ensure_ascii=False), "utf-8", errors="replace")


def read_failure(attempt: Attempt, rank: int, log: list[str]) -> Failure | None:
    """Return the failure that `rank` recorded, if any. `log` is the end of its log, where older releases put it."""
    record = records.read_optional(attempt.failure_file(rank), records.FAILURE) or old_releases.failure_in(
        log[-1] if log else ""
    )
    return Failure.from_record(record)


def read_rank_exit(attempt: Attempt, rank: int) -> RankExit | None:
    """Return the exit of `rank` from its status file, or None if its program has not run to its end."""
    with suppress(OSError, ValueError):
        return RankExit(rank, None, _signed(int((attempt.path / f"rank-{rank}.status").read_text())), "")
    return None


def _signed(status: int) -> int:
    """Return a shell's exit status with a signal as a negative number. A shell reports signal N as 128 + N."""
    return 128 - status if 0 < status - 128 < signal.NSIG else status


def parse_rank_exit(line: str) -> RankExit | None:
    """Return the report in a line of the starter's output, or None unless rank.sh printed that line."""
    # The starter may put a label in front of the report. Either form of report may quote a log line of the other form.
    start = REPORT_START.search(line)
    if start and not old_releases.rank_exit_in(line[: start.start()]):
        try:
            # The parsing is not strict, because rank.sh does not escape the control characters of a log line.
            record = json.JSONDecoder(strict=False).raw_decode(line, start.start())[0]
        except ValueError:  # The starter has split a long line.
            record = json.loads(start[0] + "}")
    else:
        record = old_releases.rank_exit_in(line)
    if not record:
        return None
    status = _signed(record["status"])
    failure = Failure.from_record(record.get("failure"))
    return RankExit(
        record["rank"], record["host"], status, str(failure or record.get("last_line", "").strip()), failure
    )
