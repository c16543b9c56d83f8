"""Records which Python packages an attempt ran with.

This file also runs as a script in the ranks' Python, which may lack launcher and its dependencies, so it imports only
the standard library.
"""

import os
import sys
from pathlib import Path


def note_packages(attempt: Path) -> None:
    """Write the Python version and every installed package's version to packages.txt in the folder `attempt`."""
    # The versions come from the names of the .dist-info and .egg-info folders. importlib.metadata would open a file
    # for each package, which takes seconds on a busy disk.
    folders = [Path(entry) for entry in sys.path if Path(entry).is_dir()]
    packages = [path.stem.partition("-") for folder in folders for path in folder.glob("*-*.*-info")]
    # The list is reversed so that the first copy of a package on sys.path wins, as it does on import.
    versions = {name: version.partition("-")[0] for name, _, version in reversed(packages)}
    lines = [f"{name}=={versions[name]}" for name in sorted(versions, key=str.lower)]
    (attempt / "packages.txt").write_text(
        "\n".join([f"# Python {sys.version.split()[0]}, {sys.executable}", *lines, ""])
    )


if __name__ == "__main__":
    note_packages(Path(os.environ["LAUNCHER_RUN_DIR"], "attempts", os.environ["LAUNCHER_ATTEMPT"]))
