"""Finding, in the ends of the logs, the rank that failed first. The others only say that their peer has gone."""

import re
import signal
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from launcher.runs import files
from launcher.runs.directory import STOPPED, Attempt
from launcher.runs.failures.diagnosis import Ending
from launcher.runs.failures.log_patterns import SHOWN, Sign, read_sign, tidy

ECHOES = ("network", "nccl", "hang")  # what a rank may say merely because another has failed
DUMP = re.compile(r"Timeout \(\d+:")  # how faulthandler begins
IN_A_COLLECTIVE = re.compile(r"torch/distributed/|horovod/|mpi4py/|in _engine_run_backward|in _rebuild_buckets")


@dataclass(frozen=True)
class Inquest:
    attempt: Attempt
    hosts: Sequence[str | None]  # of each rank

    def examine(self, ending: Ending) -> Ending:
        """`ending` names the first rank to exit. The result names the one to blame, with its last words."""
        if ending.status in (0, STOPPED) or ending.interruption:
            return ending
        if ending.lost:
            rank = next((rank for rank, host in enumerate(self.hosts) if host in ending.lost), None)
            return replace(ending, rank=rank, host=ending.lost[0])
        if ending.hung:
            return ending if ending.host else self.of_a_hang(ending)
        found = self._of_the_starter(ending) if ending.rank is None else self._of_a_rank(ending, ending.rank)
        # On a full disk a rank can write neither its error nor its report.
        return replace(found, sign="full_disk") if not found.sign and files.is_full(self.attempt.run.path) else found

    def _of_the_starter(self, ending: Ending) -> Ending:
        log = files.last_lines(self.attempt.starter_log)
        if killed := re.search(r".*task (\d+): Out Of Memory", "\n".join(log)):  # together with its rank.sh
            return self._with(self._blame(ending, [int(killed[1])]), read_sign([killed[0]]))
        return self._with(ending, read_sign(log))

    def _of_a_rank(self, ending: Ending, rank: int) -> Ending:
        log, reported = self._log(rank), read_sign([ending.last_line])
        sign = read_sign(log, ending.status)
        if reported.cause and not sign.cause:  # another node's log may not have reached this one yet
            sign = reported
        if ending.status < 0 and ending.status != -signal.SIGABRT:
            # It had no chance to say why. Only the note that rank.sh adds is about its death.
            sign = reported if reported.cause == "host_out_of_memory" else Sign(None, ending.last_line, tidy(log)[-3:])
        elif sign.cause in ECHOES and (first := self.first_to_fail()):
            return replace(self._with(self._blame(ending, [first[0]]), first[1]), status=1)
        elif sign.cause == "hang":
            late = [rank for rank in self._ranks if self._sign(rank).cause not in ECHOES]
            return self._with(self._blame(ending, late), sign)
        return self._with(ending, sign)

    def first_to_fail(self) -> tuple[int, Sign] | None:
        """Of the ranks that died for a reason of their own, the one whose log ends first."""
        signs = ((rank, self._sign(rank)) for rank in self._ranks)
        found = ((rank, sign) for rank, sign in signs if sign.is_fatal and sign.cause not in (None, *ECHOES))
        return min(found, key=lambda pair: self.attempt.log(pair[0]).stat().st_mtime_ns, default=None)

    def of_a_hang(self, ending: Ending) -> Ending:
        """Best before the ranks are ended: a frozen one is then the one that has not dumped its stack."""
        stacks = [self._stack(rank) for rank in self._ranks]
        places = Counter(stack[-1] for stack in stacks if stack)
        waiting = {stack[-1] for stack in stacks if IN_A_COLLECTIVE.search(" ".join(stack[-1:]))}
        # NCCL's collectives return at once, and the ranks then wait wherever they next need the device.
        waiting = waiting or {place for place, count in places.items() if count > len(stacks) / 2 and stacks[1:]}
        found = self._blame(ending, [rank for rank, stack in enumerate(stacks) if not (stack and stack[-1] in waiting)])
        return replace(found, lines=stacks[found.rank or 0])

    @property
    def _ranks(self) -> range:
        return range(len(self.hosts))

    def _log(self, rank: int) -> list[str]:
        return files.last_lines(self.attempt.log(rank))

    def _sign(self, rank: int) -> Sign:
        return read_sign(self._log(rank))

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
        return tidy(frames[:SHOWN][::-1])

    def _blame(self, ending: Ending, suspects: list[int]) -> Ending:
        """One rank, or one whole node of several. Anything else would be a guess."""
        host = self.hosts[suspects[0]] if suspects else None
        if len(suspects) == 1:
            return replace(ending, rank=suspects[0], host=host)
        is_a_node = suspects == [rank for rank in self._ranks if self.hosts[rank] == host] != list(self._ranks)
        return replace(ending, rank=None, host=host if is_a_node else None)

    def _with(self, ending: Ending, sign: Sign) -> Ending:
        return replace(ending, sign=sign.cause, last_line=sign.line or ending.last_line, lines=sign.lines)
