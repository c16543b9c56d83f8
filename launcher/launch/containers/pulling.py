"""Getting the image before any rank needs it."""

from pathlib import Path

from launcher.errors import RequestError
from launcher.launch import scheduler
from launcher.launch.allocation import Allocation
from launcher.launch.containers import RUNTIMES
from launcher.spec.job import Job


def fetch_before_queueing(job: Job) -> None:
    """A login node usually has the network that compute nodes lack, and its time is free."""
    if job.container.runtime and job.container.image:
        runtime, image = RUNTIMES[job.container.runtime], job.container.image
        on_nodes = job.launch.executor == "slurm" and runtime.fetch_on_each_node(image, Path())
        # Otherwise `setup` provides the runtime, and the supervisor pulls. A missing file can be seen without it.
        if not on_nodes and (runtime.is_installed() or image.startswith("/")):
            runtime.fetch(image, Path(job.runs_dir))


def fetch_in_allocation(job: Job, allocation: Allocation, scripts: Path) -> None:
    if not (job.container.runtime and job.container.image):
        return
    runtime, image = RUNTIMES[job.container.runtime], job.container.image
    if allocation.job_id and (command := runtime.fetch_on_each_node(image, scripts)):
        if not scheduler.on_each_node(allocation.hosts, command):
            raise RequestError(
                f"A node could not get {image}: is {job.container.runtime} running there, and the image in a registry?"
            )
    elif runtime.is_installed():
        runtime.fetch(image, Path(job.runs_dir))
    else:
        raise RequestError(f"container.runtime: {job.container.runtime} is not installed here. Load it in setup.")
