"""A command as a value. This is the one place where values become shell text."""

import os
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Command:
    argv: tuple[str, ...]
    cwd: Path
    env: dict[str, str] = field(default_factory=dict)  # on top of the environment that it inherits

    def __str__(self) -> str:
        assignments = [f"{name}={shlex.quote(value)}" for name, value in self.env.items()]
        return " \\\n  ".join([f"cd {shlex.quote(str(self.cwd))} &&", *assignments, shlex.join(self.argv)])


def _checked(line: str) -> str:
    """bash lets a failure to the left of && pass. That is meant after a test, and not after `module load`."""
    if "&&" not in line or "\n" in line or re.match(r"\s*(\[|test |if |elif |while |for |command -v )", line):
        return line
    return f"{line}\n[ $? = 0 ] || launcher_setup_failed {shlex.quote(f'setup failed: {line}')}"


def supervisor_lines(
    setup: list[str], workdir: Path, supervisor: Command, path: str, failure_file: Path = Path(os.devnull)
) -> list[str]:
    """The body of a bash script that runs the user's `setup` lines in `workdir`, then becomes the supervisor.

    `path` is the PATH at submission. If a line fails, the script writes a message to `failure_file` and exits.
    """
    lines = []
    if setup:
        submitted = ":".join(dict.fromkeys([str(Path(supervisor.argv[0]).parent), *path.split(":")]))
        lines += [
            # A login shell may reset PATH, and with it the environment that was active at submission.
            f'export PATH={shlex.quote(submitted)}:"$PATH"',
            f'launcher_setup_failed() {{ echo "$1" >&2; echo "$1" >{shlex.quote(str(failure_file))}; exit 1; }}',
            # Unlike `set -e`, this does not reach into the functions of `module` or `conda`.
            """trap 'launcher_setup_failed "setup failed with status $?: $BASH_COMMAND"' ERR""",
            f"cd {shlex.quote(str(workdir))}",
            *(_checked(line) for line in setup),
        ]
    return [
        *lines,
        # `python -m` imports from the working directory first, so this runs the snapshot.
        f"cd {shlex.quote(str(supervisor.cwd))} || exit",
        *(f"export {name}={shlex.quote(value)}" for name, value in supervisor.env.items()),
        f"exec {shlex.join(supervisor.argv)}",
    ]
