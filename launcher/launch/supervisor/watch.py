"""Watching the ranks of one attempt until they end, fail or hang."""

import signal
import subprocess
import time
from collections.abc import Callable

from launcher.runs import files
from launcher.runs.directory import EXIT_STOPPED, Attempt
from launcher.runs.failures.diagnosis import AttemptResult
from launcher.runs.failures.failure import parse_rank_exit
from launcher.script import allowed_silence
from launcher.spec.job import Job

# A command that is not resumable may never look at the stop file.
BRIEF_GRACE_SECONDS = 5
# The ranks dump their stacks at the timeout itself, each by its own clock.
DUMP_SECONDS = 2


class HangDetector:
    """Whether the progress file still changes, by this process's clock: the nodes' own may disagree."""

    def __init__(self, job: Job, attempt: Attempt) -> None:
        self._file, self._timeout, self._is_trainer = attempt.progress_file, job.launch.hang_timeout, not job.command
        self._seen: tuple[int, int] | None = None
        self._since = time.monotonic()

    def is_hung(self) -> bool:
        if self._timeout is None:
            return False
        try:
            about = self._file.stat()
            if (seen := (about.st_mtime_ns, about.st_ino)) != self._seen:
                self._seen, self._since = seen, time.monotonic()
        except FileNotFoundError:
            if not self._is_trainer:
                return False  # without heartbeats, a command is never taken for hung
        silence = time.monotonic() - self._since - DUMP_SECONDS
        if silence <= self._timeout:
            return False
        starting = self._is_trainer and (self._seen is None or "starting" in files.read_record(self._file))
        return silence > allowed_silence(self._timeout, starting)


def watch(
    running: list[subprocess.Popen[bytes]],
    job: Job,
    attempt: Attempt,
    must_end: Callable[[], bool],
    warned: Callable[[], bool],
) -> AttemptResult:
    """`must_end`: the run is cancelled, or Slurm is ending it. `warned`: its time limit is near."""
    output, exits, hang_detector = files.Tail(attempt.starter_log), list[AttemptResult](), HangDetector(job, attempt)
    stopping, saved, give_up_at, look_at, began = False, False, float("inf"), 0.0, time.monotonic()
    while True:
        statuses = [process.poll() for process in running]
        exits += reported(output.new_lines())
        failures = [result for result in exits if result.status != EXIT_STOPPED] or [
            AttemptResult(s) for s in statuses if s
        ]
        # While stopping, one rank's exit must not cut short another's saving.
        # Nor is the starter waited for once every rank has reported: after a TERM, mpirun lingers.
        if None not in statuses or len(exits) == job.resources.ranks or (failures and not stopping):
            # A rank that was killed takes its peers with it, and they leave with an ordinary error, or by TERM.
            killed = [result for result in failures if result.status < 0 and result.status != -signal.SIGTERM]
            return (killed or failures or exits or [AttemptResult(0)])[0]
        if (now := time.monotonic()) >= look_at:
            look_at = now + 0.2
            result = bool(exits) or must_end()
            if not stopping and (result or warned()):
                attempt.stop_file.touch()
                stopping = True
            # A command that will not be continued is left whatever time it has.
            if result or (stopping and job.resumable):
                grace = job.launch.stop_timeout if job.resumable or exits else BRIEF_GRACE_SECONDS
                give_up_at = min(give_up_at, now + grace)
            # An mpirun that has had Slurm's TERM may pass on neither the ranks' reports nor their leave-taking.
            if saved:
                return AttemptResult(EXIT_STOPPED)
            saved = stopping and not job.command and "stopped" in files.read_record(attempt.progress_file)
            if hang_detector.is_hung():
                return AttemptResult(-signal.SIGTERM, hung=True)
        if now > give_up_at:
            return (failures or [AttemptResult(-signal.SIGTERM)])[0]
        # Each round opens a file that is shared, and a run that has lasted a minute may last for days.
        time.sleep(min(0.2, 0.02 + (now - began) / 300))


def reported(lines: list[bytes]) -> list[AttemptResult]:
    """Return a result for each rank whose exit rank.sh has reported in `lines` of the starter's output."""
    exits = filter(None, (parse_rank_exit(line.decode(errors="replace")) for line in lines))
    return list(map(AttemptResult.from_rank_exit, exits))
