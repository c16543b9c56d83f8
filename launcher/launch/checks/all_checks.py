"""What `check` and `submit` find out before the queue, topic by topic."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from launcher.errors import RequestError
from launcher.launch.checks import preflight
from launcher.launch.checks.finding import Finding
from launcher.launch.containers.image_pull import fetch_before_queueing
from launcher.launch.schedulers import scheduler_named
from launcher.runs.creation import place_for
from launcher.spec.job import Job

NO_ROOM, LITTLE_ROOM = 10 * 2**20, 2**30


def findings(topic: str, problems: list[str], fine: str) -> list[Finding]:
    return [Finding(topic, "error", problem) for problem in problems] or [Finding(topic, "ok", fine)]


def run_all_checks(job: Job, run_dir: Path | None) -> Iterator[Finding]:
    """`job` has been placed. An image is pulled, as `submit` would do."""
    yield from scheduler_named(job.launch.executor).check(job)
    later = ", as far as can be seen before setup" if job.setup_lines else ""
    yield from findings("code", list(preflight.of_programs(job)), f"{job.workdir}{later}")
    if not job.command:
        unseen = ", which only the nodes can see" if job.data.node_local else ""
        yield from findings(
            "data", preflight.problems_with_data(job), f"{job.data.root or 'the task has its own'}{unseen}"
        )
    if job.container.runtime:
        yield from _of_image(job)
        named = f"{len(job.container.mounts)} of your own{later}"
        yield from findings("mounts", list(preflight.of_mounts(job)), named)
    if job.pass_env:
        yield from findings("pass_env", list(preflight.of_variables(job)), ", ".join(job.pass_env) + later)
    yield from of_room(job, run_dir)


def _of_image(job: Job) -> list[Finding]:
    try:
        preflight.raise_if_problems(list(preflight.of_runtime(job)))
        if not fetch_before_queueing(job):
            return [Finding("image", "warning", f"{job.container.image} is got on the nodes. --on-cluster tests that.")]
    except RequestError as error:
        return [Finding("image", "error", str(error))]
    return [Finding("image", "ok", f"{job.container.image}, in {job.container.runtime}")]


def of_room(job: Job, run_dir: Path | None) -> list[Finding]:
    try:
        folder = place_for(job, run_dir).path
    except RequestError as error:
        return [Finding("run", "error", str(error))]
    if not preflight.can_write(folder):
        return [Finding("run", "error", f"{folder} cannot be made. Set runs_dir or --run-dir to a folder of your own.")]
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    if free < LITTLE_ROOM:
        message = f"{folder.parent} has only {free >> 20} MB free. Make room for checkpoints, or set runs_dir."
        return [Finding("run", "error" if free < NO_ROOM else "warning", message)]
    return [Finding("run", "ok", f"{folder.parent} can be written, and has {free >> 30} GB free")]
