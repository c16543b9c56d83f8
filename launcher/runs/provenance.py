"""Which commit a snapshot was taken from, and how it differs from that."""

import os
import shutil
import socket
import subprocess
from pathlib import Path

from launcher.runs import files
from launcher.runs.directory import RunDirectory

PROVENANCE, DIFF = "provenance.json", "code.diff"
NAMED = 100  # untracked files. The snapshot has their content


def git(folder: Path, *arguments: str) -> str:
    """Nothing, outside a checkout."""
    if not shutil.which("git"):
        return ""
    return os.fsdecode(subprocess.run(["git", "-C", folder, *arguments], capture_output=True, check=False).stdout)


def record_provenance(run: RunDirectory, checkout: Path | None, left_out: set[Path]) -> None:
    """Not the remote's address, which can hold a token. The record of an earlier snapshot goes where that does."""
    for name in (PROVENANCE, DIFF):
        if (run.path / name).exists():
            (run.path / name).rename(run.last_submission().path / f"earlier-{name}")
    about: files.Record = {"commit": None, "branch": None, "changed": None, "submitted_from": socket.gethostname()}
    if checkout and (commit := git(checkout, "rev-parse", "--verify", "--quiet", "HEAD").strip()):
        hidden = [f":(exclude,literal){path}" for path in left_out if checkout in path.parents]
        plainly = ["--no-color", "--no-ext-diff", "--no-textconv", "--src-prefix=a/", "--dst-prefix=b/"]
        diff = git(checkout, "-c", "core.bigFileThreshold=10m", "diff", *plainly, "HEAD", "--", ".", *hidden)
        (run.path / DIFF).write_bytes(os.fsencode(diff))
        branch = git(checkout, "branch", "--show-current").strip()
        others = git(checkout, "ls-files", "-z", "--others", "--exclude-standard", "--", ".", *hidden).split("\0")[:-1]
        about |= {
            "commit": commit,
            "branch": branch or None,
            "changed": bool(diff or others),
            "untracked": others[:NAMED],
        }
    files.replace_records(run.path / PROVENANCE, [about])
