"""The schedulers that can run a job. A new one is a file or folder here, and a line in `SCHEDULERS`."""

import os
from dataclasses import replace
from pkgutil import resolve_name

from launcher.launch.schedulers.scheduler import Scheduler
from launcher.runs.owner import Owner
from launcher.spec.job import Job
from launcher.spec.options.placement import SCHEDULERS


def scheduler_named(name: str) -> Scheduler:
    return resolve_name(SCHEDULERS[name])()


def scheduler_for(job: Job) -> Scheduler:
    """Return the scheduler of a job that has been through `place_job`, which resolves `launch.executor: auto`."""
    return scheduler_named(job.launch.executor)


def current_owner() -> Owner:
    """Describe this process, and the scheduler's job that it runs in if there is one."""
    process = Owner.process(os.getpid())
    for name in SCHEDULERS:
        if job := scheduler_named(name).current_job():
            return replace(process, job_id=job.job_id, restarts=job.restarts, job_label=job.job_label, scheduler=name)
    return process
