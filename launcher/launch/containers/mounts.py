"""What of the host a container sees."""

import csv
import io
import os
from dataclasses import dataclass
from pathlib import Path

from launcher.runs.directory import RunDirectory
from launcher.runs.snapshot import ABOUT, checkout_of
from launcher.spec.job import Job


@dataclass(frozen=True)
class Mount:
    source: str
    target: str
    read_only: bool = False

    @classmethod
    def parse(cls, text: str) -> "Mount":
        source, target, mode = text.rsplit(":", 2)
        return cls(source, target, mode == "ro")

    @property
    def flag(self) -> str:
        """For Apptainer, Docker and Podman alike. Being CSV, it takes colons and commas, as --bind cannot."""
        row = ["type=bind", f"source={self.source}", f"destination={self.target}", *["ro"] * self.read_only]
        csv.writer(text := io.StringIO(), lineterminator="").writerow(row)
        return f"--mount={text.getvalue()}"


def mounts_for(job: Job, run: RunDirectory) -> list[Mount]:
    """The user's own, and all that the job names, each at its own path. Parents come before their children."""
    workdir = Path(job.workdir).resolve()
    # A snapshot links to the checkout for what it left out, and an evaluation's links to the run that it scores.
    written = [run.path, checkout_of(workdir) or workdir]
    read = [(run.code / ABOUT).resolve().parent]
    if not job.command:
        named = [Path(path) for path in (job.data.root, job.data.classes, job.model.weights) if path]
        read += [path for path in named if path.is_absolute() and (path.exists() or str(path) == job.data.root)]
        read += [
            link.resolve() for path in named[:1] for split in ("train", "val") if (link := path / split).is_symlink()
        ]
    mounts = [Mount.parse(text) for text in job.container.mounts]
    for path in sorted(dict.fromkeys(written)) + sorted(dict.fromkeys(read)):
        covering = (m for m in mounts if m.source == m.target and path.is_relative_to(m.target))
        seen = [mount for mount in covering if not (mount.read_only and path in written)]
        if path == path.parent or any(mount.target == str(path) for mount in mounts):
            continue
        if not seen:
            mounts.append(Mount(str(path), str(path), read_only=path not in written))
        elif (real := os.path.realpath(path)) != str(path) and not any(mount.target == real for mount in mounts):
            mounts.append(Mount(real, real, read_only=True))  # what is seen is a link to somewhere else
    return sorted(mounts, key=lambda mount: Path(mount.target).parts)
