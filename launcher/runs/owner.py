"""Who is running a run: a Slurm job, a process, or a process inside a Slurm job."""

import socket
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Owner:
    job_id: str | None = None
    host: str | None = None
    pid: int | None = None
    started: float | None = None  # tells the process from a later one with the same pid
    restarts: int = 0  # how often Slurm had requeued the job when the process started
    waits_for: str | None = None  # the process has yet to start the run, as a scheduler would
    scheduler: str | None = None  # the name of the scheduler that `job_id` belongs to

    @classmethod
    def process(cls, pid: int, waits_for: str | None = None) -> "Owner":
        return cls(host=socket.gethostname(), pid=pid, started=_start_of(pid), waits_for=waits_for)

    @property
    def scheduler_name(self) -> str:
        """The scheduler of the job that the owner is or runs in, or `local` for a process outside any job."""
        # Older releases stored no name, because Slurm was the only scheduler with job ids.
        return (self.scheduler or "slurm") if self.job_id else "local"

    @property
    def is_batch_job(self) -> bool:
        """The whole Slurm job is the run's, as opposed to an allocation that the user holds."""
        return self.pid is None and self.job_id is not None

    def is_alive(self) -> bool | None:
        """None where this host cannot see the process."""
        if self.pid is None or self.host != socket.gethostname():
            return None
        started = _start_of(self.pid)
        return started is not None and abs(started - (self.started or 0)) < 2


def _start_of(pid: int) -> float | None:
    """Seconds after boot: unlike the time of day, this does not move when the clock is set."""
    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else process.create_time() - psutil.boot_time()
    except psutil.Error:
        return None
