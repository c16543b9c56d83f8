"""Notes which packages an attempt ran with. It runs as a script in the ranks' Python, which may have none of ours."""

import os
import sys
from pathlib import Path


def note_packages(attempt: Path) -> None:
    # By the folders' names: importlib.metadata opens a file for each package, which takes seconds on a busy disk.
    folders = [Path(entry) for entry in sys.path if Path(entry).is_dir()]
    found = [path.stem.partition("-") for folder in folders for path in folder.glob("*-*.*-info")]
    versions = {name: version.partition("-")[0] for name, _, version in reversed(found)}
    lines = [f"{name}=={versions[name]}" for name in sorted(versions, key=str.lower)]
    (attempt / "packages.txt").write_text(
        "\n".join([f"# Python {sys.version.split()[0]}, {sys.executable}", *lines, ""])
    )


if __name__ == "__main__":
    note_packages(Path(os.environ["LAUNCHER_RUN_DIR"], "attempts", os.environ["LAUNCHER_ATTEMPT"]))
