"""The supervisor: starts the ranks, watches them, and records how the run ended."""

import os
import signal
import socket
import subprocess
import time
import uuid

from launcher.errors import RequestError
from launcher.launch import processes, reaper, scheduler
from launcher.launch.allocation import Allocation
from launcher.launch.attempt import attempt_commands
from launcher.launch.containers.pulling import fetch_in_allocation
from launcher.launch.exits import Exit, reported
from launcher.runs.directory import STOPPED, Attempt, Submission
from launcher.runs.files import Tail
from launcher.runs.snapshot import Code
from launcher.runs.state import State
from launcher.spec.job import Job

# How long ranks have between the stop file and TERM. A command may never look at the file.
TRAINER_GRACE_SECONDS = 60
COMMAND_GRACE_SECONDS = 5
# Below the range from which Linux hands out ports, so that none is taken between our look and rank 0's bind.
PORTS = range(20000, 32000)


class Supervisor:
    def __init__(self, job: Job, allocation: Allocation, submission: Submission) -> None:
        self.job, self.allocation, self.submission = job, allocation, submission
        self.signal: int | None = None

    def run(self) -> State:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup means it
                signal.signal(number, lambda number, frame: setattr(self, "signal", number))
        if self.submission.cancel_file.exists() or self.submission != self.submission.run.last_submission():
            return self._end("cancelled")
        try:
            fetch_in_allocation(self.job, self.allocation, Code.of(self.submission.run).scripts)
            return self._conclude(self._attempt())
        except (RequestError, FileNotFoundError) as error:  # such as an mpirun that `setup` was to provide
            return self._end("cancelled" if self.submission.cancel_file.exists() else "failed", str(error))

    def _attempt(self) -> Exit:
        attempt = self.submission.claim_attempt()
        code = Code.of(attempt.run)
        commands = attempt_commands(self.job, self.allocation, attempt, code, free_port(), os.environ)
        details = {"host": socket.gethostname(), "job_id": self.allocation.job_id, "ranks": self.job.resources.ranks}
        self.submission.record("attempt_started", attempt=attempt.number, **details)
        tag = uuid.uuid4().hex
        with processes.started(commands, attempt.starter_log, tag) as running:
            ending = self._watch(running, attempt)
        if self.allocation.job_id and ending.status not in (0, STOPPED):
            # A starter that gives up kills rank.sh too, before that can sweep up.
            sweep = ["/bin/sh", str(code.scripts / "sweep.sh"), f"{reaper.TAG}={tag}"]
            scheduler.on_each_node(self.allocation.nodes, sweep, seconds=10)
        self.submission.record("attempt_ended", attempt=attempt.number, **vars(ending))
        return ending

    def _watch(self, running: list[subprocess.Popen[bytes]], attempt: Attempt) -> Exit:
        grace = COMMAND_GRACE_SECONDS if self.job.command else TRAINER_GRACE_SECONDS
        give_up_at, look_at = None, 0.0
        output, exits = Tail(attempt.starter_log), list[Exit]()
        while True:
            statuses = [process.poll() for process in running]
            exits += reported(output.new_lines())
            failures = [ending for ending in exits if ending.status != STOPPED] or [Exit(s) for s in statuses if s]
            # While stopping, one rank's exit must not cut short another's saving.
            if None not in statuses or (failures and give_up_at is None):
                # A rank that was killed takes its peers with it, and they leave with an ordinary error, or by TERM.
                killed = [ending for ending in failures if ending.status < 0 and ending.status != -signal.SIGTERM]
                return (killed or failures or exits or [Exit(0)])[0]
            now = time.monotonic()
            if give_up_at is None and (self.signal or exits or now >= look_at):
                look_at = now + 1
                if self.signal or exits or self.submission.cancel_file.exists():
                    attempt.stop_file.touch()
                    give_up_at = now + grace
            if give_up_at is not None and now > give_up_at:
                return Exit(-signal.SIGTERM)
            time.sleep(0.02)

    def _conclude(self, ending: Exit) -> State:
        cancelled = self.submission.cancel_file.exists()
        # A command that leaves with status 0 when it is told to stop has not thereby finished.
        if ending.status == 0 and not (self.job.command and (cancelled or self.signal)):
            return self._end("completed")
        job_id = self.allocation.job_id
        if cancelled or (self.signal and not (job_id and self.signal == signal.SIGTERM)):
            unsaved = ending.status != STOPPED and not self.job.command
            return self._end("cancelled", "its ranks were ended before they could save" if unsaved else None)
        if job_id and self._slurm_is_ending_the_job():
            if scheduler.reached_time_limit(job_id):
                return self._end("failed", "it reached its time limit", by_slurm=True)
            return self._end("cancelled", "Slurm ended its job", by_slurm=True)
        if ending.status == STOPPED and not self.job.command:
            return self._end("cancelled", "a rank was sent a signal, so the run saved and stopped")
        return self._end("failed", str(ending))

    def _slurm_is_ending_the_job(self) -> bool:
        # Its TERM can reach the ranks a moment before it reaches us.
        time.sleep(0 if self.signal else 0.3)
        return self.signal is not None

    def _end(self, state: State, reason: str | None = None, by_slurm: bool = False) -> State:
        self.submission.record("ended", state=state, reason=reason, by_slurm=by_slurm)
        owner = self.submission.owner()
        if state == "cancelled" and not by_slurm and owner.is_batch_job and owner.job_id:
            scheduler.cancel(owner.job_id)  # so that Slurm shows CANCELLED, and never requeues it
        return state


def free_port() -> int:
    """Supervisors that share a host have different pids, so they start looking in different places."""
    for step in range(len(PORTS)):
        port = PORTS[(os.getpid() + step * 1009) % len(PORTS)]
        with socket.socket() as probe:
            try:
                probe.bind(("", port))
            except OSError:
                continue
        return port
    raise OSError(f"No port from {PORTS.start} to {PORTS.stop} is free on this host.")
