"""Mistakes that can be seen from the login node, and so need not cost a wait in the queue."""

import importlib.util
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path

from launcher.errors import RequestError
from launcher.launch.containers.runtime import runtime_named
from launcher.launch.schedulers import scheduler_named
from launcher.launch.starters import uses_mpirun
from launcher.runs.checkpoints import locate_weights
from launcher.runs.snapshot import checkout_of
from launcher.spec.class_file import read_classes
from launcher.spec.job import Job
from launcher.spec.options.compression import NEEDS_TORCHAO
from launcher.spec.options.optimizer import needs_apex
from launcher.spec.options.training import GENERATED, PRETRAINED, read_secret


def problems_with(
    job: Job, splits: tuple[str, ...] = ("train", "val"), fresh: bool = True, unfinished_runs: Sequence[str] = ()
) -> list[str]:
    ours = [problem for check in (of_programs, of_runtime, of_mounts, of_variables) for problem in check(job)]
    return [*ours, *(() if job.command else problems_with_data(job, splits, fresh, unfinished_runs))]


def problems_with_data(
    job: Job, splits: tuple[str, ...] = ("train", "val"), fresh: bool = True, unfinished_runs: Sequence[str] = ()
) -> list[str]:
    """Return a message for each input of the built-in trainer that it could not read.

    `fresh` says that the run has no checkpoint, so that its initial weights will be read. Data and weights inside
    `unfinished_runs`, which the job waits for, are not checked.
    """

    def is_written(path: str | None) -> bool:
        return bool(path) and not any(Path(str(path)).resolve().is_relative_to(run) for run in unfinished_runs)

    problems: list[str] = []
    sees_data = not job.data.node_local and (job.data.root is None or is_written(job.data.root))
    reads_weights = fresh and job.model.weights != PRETRAINED and is_written(job.model.weights)
    if sees_data and job.data.root not in (None, GENERATED):
        problems += job.task_spec.check_data_root(job, splits)
    readings: list[tuple[object, Callable[[], object]]] = [
        (sees_data and job.data.classes, lambda: read_classes(Path(str(job.data.classes)))),
        (not job.setup_lines, lambda: read_secret(job.checkpoint)),
        (reads_weights, lambda: locate_weights(Path(str(job.model.weights)))),
    ]
    missing = [file for file in job.optimizer.mask_files if fresh and "train" in splits and not Path(file).is_file()]
    problems += [f"optimizer.masks: {file} is not a file. Give one of tensors, or nonzero." for file in missing]
    for applies, read in readings:
        try:
            if applies:
                read()
        except RequestError as error:
            problems.append(str(error))
    return problems


def can_write(folder: Path) -> bool:
    """Or make."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def raise_if_problems(problems: list[str]) -> None:
    if problems:
        raise RequestError("\n".join(problems))


def _of_starter(job: Job) -> Iterator[str]:
    if not uses_mpirun(job):
        yield from scheduler_named(job.launch.executor).starter_problems(job)
    elif not shutil.which("mpirun"):
        yield "The ranks would be started by mpirun, which is not installed. Install an MPI, or load one in setup."


def of_runtime(job: Job) -> Iterator[str]:
    if (runtime := job.container.runtime) and not job.setup_lines and not runtime_named(runtime).is_installed():
        yield f"container.runtime: {runtime} is not installed here. If the nodes have it, or a module, say so in setup."


def of_mounts(job: Job) -> Iterator[str]:
    for mount in job.container.parsed_mounts:
        if not job.setup and not Path(mount.source).exists():
            yield f"container.mounts: {mount.source} does not exist. If only the nodes have it, `mkdir -p` it in setup."


def of_variables(job: Job) -> Iterator[str]:
    for number, name in enumerate(job.pass_env, 1):
        if name not in os.environ and not job.setup:
            # A name in lower case may be the secret itself, which the shell has expanded.
            yield f"pass_env: {name if name.isupper() else f'name {number}'} is not set. Export it, here or in setup."


def of_programs(job: Job) -> Iterator[str]:
    workdir = Path(job.workdir)
    if not workdir.is_dir():
        yield f"workdir: {workdir} is not a folder. Point it at your code."
    if job.copy_to and not can_write(Path(job.copy_to)):
        yield f"copy_to: {job.copy_to} cannot be written. Choose a folder of your own."
    runtime = job.container.runtime
    if not (job.command or job.launch.python or runtime):
        if importlib.util.find_spec("torch") is None:
            yield "This Python has no torch, and the ranks would use it. Set launch.python to one that has."
        elif job.backend == "horovod" and importlib.util.find_spec("horovod") is None:
            yield "backend: horovod needs the extra `horovod`. containers/build-horovod.sh builds its wheel."
        if job.optimizer.name.startswith("apex") and not job.setup_lines and importlib.util.find_spec("amp_C") is None:
            yield needs_apex(job.optimizer.name)
        yield from () if job.setup_lines else _of_modules(job)
    if script := script_of(job):
        # The image may have one at an absolute path, and setup may fetch one.
        elsewhere = (job.setup or runtime) if Path(script).is_absolute() else Path(script).parts[0] in str(job.setup)
        if not elsewhere and not (workdir / script).is_file():
            yield f"command: {script} is not in {workdir}. Check the name, or set workdir to its folder."
    if job.setup_lines:
        return  # it may provide any program
    yield from _of_starter(job)
    if runtime:
        return  # the other programs are in the image
    if job.launch.python and not shutil.which(job.launch.python):
        yield f"launch.python: {job.launch.python} is not a program that can be run. Check the path."
    if not job.command:
        return
    program = job.command[0]
    if not _is_interpreter(program) and not shutil.which(
        workdir / program if "/" in program else program, path=job.env.get("PATH")
    ):
        remedy = f"Write [python, {program}, ...]." if program.endswith(".py") else "Check it, or provide it in setup."
        yield f"command: {program} is not a program that can be run. {remedy}"


def _of_modules(job: Job) -> Iterator[str]:
    """They are looked for, and not imported."""
    if (extra := job.task_spec.extra) and importlib.util.find_spec(extra[0]) is None:
        yield job.task_spec.missing_extra_message()
    if job.compress.method == "qat" and importlib.util.find_spec("torchao") is None:
        yield NEEDS_TORCHAO
    if not job.task_spec.is_built_in:
        top = re.split(r"[.:]", job.task)[0]
        folders = [job.workdir, str(checkout_of(Path(job.workdir))), *job.env.get("PYTHONPATH", "").split(":")]
        if not (PathFinder.find_spec(top, folders) or importlib.util.find_spec(top)):
            yield f"task: there is no module {top} in {job.workdir}. Check the name, or set workdir to its folder."


def _is_interpreter(program: str) -> bool:
    return Path(program).name.startswith("python") or program in ("bash", "sh")


def script_of(job: Job) -> str | None:
    program, *arguments = job.command or [""]
    first = next((word for word in arguments if word not in ("-u", "-O", "-B")), "")
    return first if _is_interpreter(program) and first.endswith((".py", ".sh")) else None
