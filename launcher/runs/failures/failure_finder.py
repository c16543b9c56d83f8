"""Finding, in the ends of the logs, the rank that failed first. The others only say that their peer has gone."""

import re
import signal
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from launcher.runs import files
from launcher.runs.directory import EXIT_STOPPED, Attempt
from launcher.runs.failures.diagnosis import AttemptResult
from launcher.runs.failures.failure import read_failure
from launcher.runs.failures.log_patterns import SHOWN, LogMatch, match_log, without_noise

ECHOES = ("network", "nccl", "hang")  # what a rank may say merely because another has failed
DUMP = re.compile(r"Timeout \(\d+:")  # how faulthandler begins
IN_A_COLLECTIVE = re.compile(r"torch/distributed/|horovod/|mpi4py/|in _engine_run_backward|in _rebuild_buckets")


@dataclass(frozen=True)
class FailureFinder:
    attempt: Attempt
    hosts: Sequence[str | None]  # of each rank

    def examine(self, result: AttemptResult) -> AttemptResult:
        """`result` names the first rank to exit. The result names the one to blame, with its last words."""
        if result.status in (0, EXIT_STOPPED) or result.interruption:
            return result
        if result.lost:
            rank = next((rank for rank, host in enumerate(self.hosts) if host in result.lost), None)
            return replace(result, rank=rank, host=result.lost[0])
        if result.hung:
            return result if result.host else self.of_a_hang(result)
        found = self._of_the_starter(result) if result.rank is None else self._of_a_rank(result, result.rank)
        # On a full disk a rank can write neither its error nor its report.
        return replace(found, sign="full_disk") if not found.sign and files.is_full(self.attempt.run.path) else found

    def _of_the_starter(self, result: AttemptResult) -> AttemptResult:
        log = files.last_lines(self.attempt.starter_log)
        if killed := re.search(r".*task (\d+): Out Of Memory", "\n".join(log)):  # together with its rank.sh
            return self._with(self._blame(result, [int(killed[1])]), match_log([killed[0]]))
        return self._with(result, match_log(log))

    def _of_a_rank(self, result: AttemptResult, rank: int) -> AttemptResult:
        reported = _with_known_cause(match_log([result.last_line]), result.sign, result.last_line)
        sign = self._sign(rank, result.status)
        # If the log shows no cause, NFS may still be hiding its end from this node.
        sign = _with_known_cause(sign, result.sign, result.last_line) if sign.cause or not reported.cause else reported
        if result.status < 0 and result.status != -signal.SIGABRT:
            # The rank had no chance to say why it died, so only the cause that rank.sh recorded counts.
            sign = LogMatch(result.sign, result.last_line, without_noise(self._log(rank))[-3:])
        elif sign.cause in ECHOES and (first := self.first_to_fail()):
            return replace(self._with(self._blame(result, [first[0]]), first[1]), status=1)
        elif sign.cause == "hang":
            late = [rank for rank in self._ranks if self._sign(rank).cause not in ECHOES]
            return self._with(self._blame(result, late), sign)
        return self._with(result, sign)

    def first_to_fail(self) -> tuple[int, LogMatch] | None:
        """Of the ranks that died for a reason of their own, the one whose log ends first."""
        signs = ((rank, self._sign(rank)) for rank in self._ranks)
        found = ((rank, sign) for rank, sign in signs if sign.is_fatal and sign.cause not in (None, *ECHOES))
        return min(found, key=lambda pair: self.attempt.log(pair[0]).stat().st_mtime_ns, default=None)

    def of_a_hang(self, result: AttemptResult) -> AttemptResult:
        """Best before the ranks are ended: a frozen one is then the one that has not dumped its stack."""
        stacks = [self._stack(rank) for rank in self._ranks]
        places = Counter(stack[-1] for stack in stacks if stack)
        waiting = {stack[-1] for stack in stacks if IN_A_COLLECTIVE.search(" ".join(stack[-1:]))}
        # NCCL's collectives return at once, and the ranks then wait wherever they next need the device.
        waiting = waiting or {place for place, count in places.items() if count > len(stacks) / 2 and stacks[1:]}
        found = self._blame(result, [rank for rank, stack in enumerate(stacks) if not (stack and stack[-1] in waiting)])
        return replace(found, lines=stacks[found.rank or 0])

    @property
    def _ranks(self) -> range:
        return range(len(self.hosts))

    def _log(self, rank: int) -> list[str]:
        return files.last_lines(self.attempt.log(rank))

    def _sign(self, rank: int, status: int | None = None) -> LogMatch:
        """Return why `rank` failed, by its failure record and by the errors of other programs in its log."""
        log = self._log(rank)
        if (failure := read_failure(self.attempt, rank, log)) is None:
            return match_log(log, status)
        # The rank has also printed its record for people, as the last line. The record takes that line's place.
        earlier = log[:-1] if log and log[-1].startswith(str(failure)) else log
        match = match_log([*earlier, failure.message], status)
        if match.line == failure.message:
            repeats_traceback = failure.step is not None and len(match.lines) > 1
            match = replace(match, line=str(failure), lines=match.lines[:-1] if repeats_traceback else match.lines)
        return _with_known_cause(match, failure.cause, str(failure))

    def _stack(self, rank: int) -> list[str]:
        """The main thread's, which is dumped last. Innermost last, as in a traceback."""
        log = self._log(rank)
        dumps = [number for number, line in enumerate(log) if DUMP.search(line)]
        frames: list[str] = []
        for line in log[dumps[-1] + 1 :] if dumps else ():
            if line.startswith("Thread 0x"):
                frames = []
            elif line.startswith("  File "):
                frames.append(line)
            elif line.strip():
                break
        return without_noise(frames[:SHOWN][::-1])

    def _blame(self, result: AttemptResult, suspects: list[int]) -> AttemptResult:
        """One rank, or one whole node of several. Anything else would be a guess."""
        host = self.hosts[suspects[0]] if suspects else None
        if len(suspects) == 1:
            return replace(result, rank=suspects[0], host=host)
        is_a_node = suspects == [rank for rank in self._ranks if self.hosts[rank] == host] != list(self._ranks)
        return replace(result, rank=None, host=host if is_a_node else None)

    def _with(self, result: AttemptResult, sign: LogMatch) -> AttemptResult:
        return replace(result, sign=sign.cause, last_line=sign.line or result.last_line, lines=sign.lines)


def _with_known_cause(match: LogMatch, cause: str | None, line: str) -> LogMatch:
    """Return `match` with the `cause` that a rank recorded, unless that is only `exception` and the log says more."""
    return match if cause is None or (cause == "exception" and match.cause) else replace(match, cause=cause, line=line)
