"""What of the host a container sees."""

import csv
import io
import os
from pathlib import Path

from launcher.runs.directory import RunDirectory
from launcher.runs.snapshot import ABOUT, checkout_of
from launcher.spec.job import Job
from launcher.spec.options.container import Mount

MAX_LINKS = 40


def mount_flag(mount: Mount) -> str:
    """Return the `--mount` flag for Apptainer, Docker or Podman. As CSV it takes colons and commas, unlike `--bind`."""
    row = ["type=bind", f"source={mount.source}", f"destination={mount.target}", *["ro"] * mount.read_only]
    csv.writer(text := io.StringIO(), lineterminator="").writerow(row)
    return f"--mount={text.getvalue()}"


def mounts_for(job: Job, run: RunDirectory) -> list[Mount]:
    """The user's own, and all that the job names, each at its own path. Parents come before their children."""
    workdir = Path(job.workdir).resolve()
    # A snapshot links to the checkout for what it left out, and an evaluation's links to the run that it scores.
    written = [run.path, checkout_of(workdir) or workdir]
    read = [(run.code / ABOUT).resolve().parent]
    caches = (os.environ | job.env).get
    written += [Path(path) for name in ("TORCH_HOME", "HF_HOME") if (path := caches(name)) and Path(path).is_dir()]
    if job.command:
        # Such as `data -> /scratch/data`.
        written += [entry for entry in sorted(workdir.glob("[!.]*")) if entry.is_symlink() and entry.is_dir()]
    else:
        written += [Path(stage)] if (stage := job.data.stage_folder(os.environ)) and Path(stage).is_dir() else []
        written += [folder for folder in job.task_spec.cache_folders(job) if folder.is_dir()]
        inputs = (
            job.data.root,
            job.data.classes,
            job.model.weights,
            job.checkpoint.key_file,
            *job.optimizer.mask_files,
        )
        named = [Path(path) for path in inputs if path]
        read += [path for path in named if path.is_absolute() and (path.exists() or str(path) == job.data.root)]
        data_folders = job.task_spec.data_folders(job)
        read += [link for path in named[:1] for name in data_folders if (link := path / name).is_symlink()]
    mounts = job.container.parsed_mounts
    for read_only, paths in ((False, written), (True, read)):
        for needed in sorted(map(Path.absolute, paths)):
            _make_visible(needed, read_only, mounts)
    return sorted(mounts, key=lambda mount: Path(mount.target).parts)


def _make_visible(path: Path, read_only: bool, mounts: list[Mount], hops: int = 0) -> None:
    if path == path.parent or hops > MAX_LINKS or any(mount.target == str(path) for mount in mounts):
        return
    usable = (mount for mount in mounts if mount.source == mount.target and (read_only or not mount.read_only))
    within = [Path(mount.target) for mount in usable if path.is_relative_to(mount.target)]
    if not within:
        mounts.append(Mount(str(path), str(path), read_only))
        return
    # A link that a mount shows is followed inside the container, so what it spells out must be there too.
    for step in (*reversed(path.parents), path):
        if max(within) in step.parents and step.is_symlink():
            spelled = Path(os.path.normpath(step.parent / step.readlink() / path.relative_to(step)))
            return _make_visible(spelled, read_only, mounts, hops + 1)
