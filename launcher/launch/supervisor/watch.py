"""Watching the ranks of one attempt until they end, fail or hang."""

import signal
import subprocess
import time
from collections.abc import Callable
from dataclasses import replace

from launcher.runs import files
from launcher.runs.directory import EXIT_STOPPED, Attempt
from launcher.runs.failures.diagnosis import AttemptResult
from launcher.runs.failures.failure import parse_rank_exit
from launcher.script import allowed_silence
from launcher.spec.job import Job

# The time that a command gets to stop if it is not resumable. Such a command may never look at the stop file.
BRIEF_GRACE_SECONDS = 5
# The ranks dump their stacks when the hang timeout passes, each by its own clock. This is the time allowed for that.
STACK_DUMP_SECONDS = 2


class HangDetector:
    """Detects that an attempt's progress file has stopped changing for longer than `launch.hang_timeout`.

    The silence is timed with this process's clock and not with the file's times, because nodes' clocks may disagree.
    """

    def __init__(self, job: Job, attempt: Attempt) -> None:
        self._file, self._timeout, self._is_trainer = attempt.progress_file, job.launch.hang_timeout, not job.command
        self._version: tuple[int, int] | None = None  # the file's modification time and inode at the last look
        self._changed_at = time.monotonic()

    def is_hung(self) -> bool:
        if self._timeout is None:
            return False
        try:
            stat = self._file.stat()
            if (version := (stat.st_mtime_ns, stat.st_ino)) != self._version:
                self._version, self._changed_at = version, time.monotonic()
        except FileNotFoundError:
            if not self._is_trainer:
                return False  # without heartbeats, a command is never taken for hung
        silence = time.monotonic() - self._changed_at - STACK_DUMP_SECONDS
        if silence <= self._timeout:
            return False
        starting = self._is_trainer and (self._version is None or "starting" in files.read_record(self._file))
        return silence > allowed_silence(self._timeout, starting)


def watch_ranks(
    running: list[subprocess.Popen[bytes]],
    job: Job,
    attempt: Attempt,
    must_end: Callable[[], bool],
    time_limit_is_near: Callable[[], bool],
    is_abandoned: Callable[[], bool] = lambda: False,
) -> AttemptResult:
    """Wait until the `running` starter commands end, a rank fails or the ranks hang, and return the result.

    `must_end` returns whether the run is cancelled or the scheduler is ending its job. When either callback is true,
    or a rank has exited to be continued, this function creates the stop file, which tells the ranks to save and exit.
    `is_abandoned` returns whether the run directory has been deleted or moved. This function then returns at once and
    writes nothing, because the path may now belong to another run.
    """
    output, hang_detector = files.Tail(attempt.starter_log), HangDetector(job, attempt)
    exits: list[AttemptResult] = []
    stopping = trainer_has_stopped = False
    began, next_check, give_up_at = time.monotonic(), 0.0, float("inf")
    while True:
        if is_abandoned():
            return AttemptResult(-signal.SIGTERM)
        statuses = [process.poll() for process in running]
        exits += _reported_exits(output.new_lines())
        failures = [result for result in exits if result.status != EXIT_STOPPED]
        failures = failures or [AttemptResult(status) for status in statuses if status]
        # While the ranks are stopping, one rank's exit must not cut short another rank's saving.
        # Once every rank has reported, the starter is not waited for, because mpirun lingers after a SIGTERM.
        if None not in statuses or len(exits) == job.resources.ranks or (failures and not stopping):
            # A killed rank is blamed first, because its peers then exit too, with an ordinary error or by SIGTERM.
            killed = [result for result in failures if result.status < 0 and result.status != -signal.SIGTERM]
            return replace((killed or failures or exits or [AttemptResult(0)])[0], told_to_stop=stopping)
        if (now := time.monotonic()) >= next_check:
            next_check = now + 0.2
            is_ending = bool(exits) or must_end()
            if not stopping and (is_ending or time_limit_is_near()):
                attempt.stop_file.touch()
                stopping = True
            # Near the time limit, a command that cannot be resumed is left to use the time that remains.
            if is_ending or (stopping and job.resumable):
                grace = job.launch.stop_timeout if job.resumable or exits else BRIEF_GRACE_SECONDS
                give_up_at = min(give_up_at, now + grace)
            # After the scheduler's SIGTERM, mpirun may pass on neither the ranks' reports nor their exits. So the
            # trainer's own word in the progress file also ends the wait, one check later.
            if trainer_has_stopped:
                return AttemptResult(EXIT_STOPPED, told_to_stop=True)
            trainer_has_stopped = stopping and not job.command and "stopped" in files.read_record(attempt.progress_file)
            if hang_detector.is_hung():
                return AttemptResult(-signal.SIGTERM, hung=True, told_to_stop=stopping)
        if now > give_up_at:
            return replace((failures or [AttemptResult(-signal.SIGTERM)])[0], told_to_stop=True)
        # Polling slows down: each round opens a shared file, and a run that has lasted a minute may last for days.
        time.sleep(min(0.2, 0.02 + (now - began) / 300))


def _reported_exits(lines: list[bytes]) -> list[AttemptResult]:
    """Return a result for each rank whose exit rank.sh has reported in `lines` of the starter's output."""
    exits = filter(None, (parse_rank_exit(line.decode(errors="replace")) for line in lines))
    return list(map(AttemptResult.from_rank_exit, exits))
