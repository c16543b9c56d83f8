"""The record of which git commit a snapshot was taken from, and how the snapshot differs from that commit."""

import os
import shutil
import socket
import subprocess
from pathlib import Path

from launcher.runs import files
from launcher.runs.directory import RunDirectory

PROVENANCE_FILE, DIFF_FILE = "provenance.json", "code.diff"
MAX_UNTRACKED_NAMES = 100  # Only the list of names is cut off. The snapshot has the untracked files themselves.


def git(folder: Path, *arguments: str) -> str:
    """Run git in `folder` and return its output, which is empty outside a checkout or if git is not installed."""
    if not shutil.which("git"):
        return ""
    return os.fsdecode(subprocess.run(["git", "-C", folder, *arguments], capture_output=True, check=False).stdout)


def record_provenance(run: RunDirectory, checkout: Path | None, excluded: set[Path]) -> None:
    """Write the run's `provenance.json` and `code.diff`, which describe `checkout` without the `excluded` paths.

    The files of an earlier snapshot move to the last submission's folder, as that snapshot does. The address of the
    git remote is not recorded, because it can hold a token.
    """
    for name in (PROVENANCE_FILE, DIFF_FILE):
        if (run.path / name).exists():
            (run.path / name).rename(run.last_submission().path / f"earlier-{name}")
    record: files.Record = {"commit": None, "branch": None, "changed": None, "submitted_from": socket.gethostname()}
    if checkout and (commit := git(checkout, "rev-parse", "--verify", "--quiet", "HEAD").strip()):
        pathspec = ["--", ".", *(f":(exclude,literal){path}" for path in excluded if checkout in path.parents)]
        # These flags override the user's git configuration, so that `git apply` accepts the diff.
        plain_format = ["--no-color", "--no-ext-diff", "--no-textconv", "--src-prefix=a/", "--dst-prefix=b/"]
        diff = git(checkout, "-c", "core.bigFileThreshold=10m", "diff", *plain_format, "HEAD", *pathspec)
        (run.path / DIFF_FILE).write_bytes(os.fsencode(diff))
        untracked = git(checkout, "ls-files", "-z", "--others", "--exclude-standard", *pathspec).split("\0")[:-1]
        record |= {"commit": commit, "branch": git(checkout, "branch", "--show-current").strip() or None}
        record |= {"changed": bool(diff or untracked), "untracked": untracked[:MAX_UNTRACKED_NAMES]}
    files.replace_records(run.path / PROVENANCE_FILE, [record])
