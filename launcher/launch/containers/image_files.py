"""Images that are files on the shared file system, and pulling one there."""

import hashlib
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from launcher.errors import RequestError
from launcher.runs import files


def pulled_file(address: str, runs_dir: Path, suffix: str) -> Path:
    readable = re.sub(r"[^\w.-]+", "-", address.rpartition("/")[2])[:60]
    return runs_dir / ".images" / f"{readable}-{hashlib.sha256(address.encode()).hexdigest()[:12]}{suffix}"


def require_file(image: str) -> None:
    if not Path(image).exists():
        raise RequestError(
            f"container.image: {image} does not exist. Make it with `launcher image build`, "
            "or for an image in a registry write docker://NAME."
        )


def pull_once(address: str, file: Path, command: Callable[[Path], list[str]]) -> None:
    if file.exists():
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    (file.parent / ".gitignore").write_text("*\n")
    print(f"Pulling {address} to {file}. Later jobs reuse it; remove it to pull again.", file=sys.stderr, flush=True)
    scratch = files.scratch_beside(file)
    try:
        if subprocess.run(command(scratch), stdout=2, check=False).returncode:
            raise RequestError(
                f"container.image: {address} could not be pulled. Check the name, and that you are logged in."
            )
        scratch.replace(file)
    finally:
        scratch.unlink(missing_ok=True)
