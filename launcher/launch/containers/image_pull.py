"""Getting the image before any rank needs it."""

import shlex
import subprocess
import time
from pathlib import Path

from launcher.errors import RequestError
from launcher.launch.allocation import Allocation
from launcher.launch.containers.runtime import runtime_named
from launcher.launch.schedulers import scheduler_named
from launcher.spec.job import Job


def fetch_before_queueing(job: Job) -> bool:
    """A login node usually has the network that compute nodes lack, and its time is free. Returns whether it did."""
    if job.container.runtime and job.container.image:
        runtime, image = runtime_named(job.container.runtime), job.container.image
        on_nodes = job.launch.executor != "local" and runtime.fetch_on_each_node(image, Path())
        # Otherwise `setup` provides the runtime, and the supervisor pulls. A missing file can be seen without it.
        if not on_nodes and (runtime.is_installed() or image.startswith("/")):
            runtime.fetch(image, Path(job.runs_dir))
            return True
    return False


def fetch_in_allocation(job: Job, allocation: Allocation, scripts: Path) -> None:
    if not (job.container.runtime and job.container.image):
        return
    runtime, image = runtime_named(job.container.runtime), job.container.image
    if allocation.job_id and (command := runtime.fetch_on_each_node(image, scripts)):
        statuses = scheduler_named(job.launch.executor).run_on_nodes(allocation.hosts, command)
        if statuses != dict.fromkeys(allocation.hosts, 0):
            raise RequestError(
                f"A node could not get {image}: is {job.container.runtime} running there, and the image in a registry?"
            )
    elif runtime.is_installed():
        runtime.fetch(image, Path(job.runs_dir))
    else:
        raise RequestError(f"container.runtime: {job.container.runtime} is not installed here. Load it in setup.")


def identity_of_image(job: Job) -> str | None:
    """Its name, and what tells it from a later image of that name. Hashing a file of gigabytes would cost minutes."""
    if not (job.container.runtime and job.container.image):
        return None
    image = runtime_named(job.container.runtime).stored(job.container.image, Path(job.runs_dir))
    if image.startswith("/"):
        about = Path(image).stat()
        return (
            f"{image} ({about.st_size} bytes, of {time.strftime('%Y-%m-%d %H:%M:%S', time.gmtime(about.st_mtime))} UTC)"
        )
    inspect = shlex.join([job.container.runtime, "image", "inspect", "--format={{.Id}}", image])
    failed, digest = subprocess.getstatusoutput(inspect)
    return image if failed else f"{image} ({digest.split()[-1]})"
