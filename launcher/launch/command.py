"""A command to be run later, and the quoting that turns commands into lines of a shell script."""

import os
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Command:
    """A program with its arguments, working directory and variables. `str` gives the same command as shell text."""

    argv: tuple[str, ...]
    cwd: Path
    env: dict[str, str] = field(default_factory=dict)  # added to the environment that the program inherits

    def __str__(self) -> str:
        assignments = [f"{name}={shlex.quote(value)}" for name, value in self.env.items()]
        return " \\\n  ".join([f"cd {shlex.quote(str(self.cwd))} &&", *assignments, shlex.join(self.argv)])


def _with_failure_check(line: str) -> str:
    """Return a `setup` line, followed by a check of its exit status if bash's ERR trap would miss its failure.

    The trap ignores a failure to the left of `&&`. That suits `[ -e file ] && ...`, but not `module load x && ...`.
    """
    if "&&" not in line or "\n" in line or re.match(r"\s*(\[|test |if |elif |while |for |command -v )", line):
        return line
    return f"{line}\n[ $? = 0 ] || launcher_setup_failed {shlex.quote(f'setup failed: {line}')}"


def supervisor_lines(
    setup: list[str], workdir: Path, supervisor: Command, path: str, failure_file: Path = Path(os.devnull)
) -> list[str]:
    """Return the body of a bash script that runs the user's `setup` lines in `workdir`, then becomes the supervisor.

    `path` is the PATH at submission. If a line fails, the script writes a message to `failure_file` and exits.
    """
    lines = []
    if setup:
        submitted_path = ":".join(dict.fromkeys([str(Path(supervisor.argv[0]).parent), *path.split(":")]))
        lines += [
            # A login shell may reset PATH, and with it the environment that was active at submission.
            f'export PATH={shlex.quote(submitted_path)}:"$PATH"',
            f'launcher_setup_failed() {{ echo "$1" >&2; echo "$1" >{shlex.quote(str(failure_file))}; exit 1; }}',
            # Unlike `set -e`, the trap does not reach into the functions of `module` or `conda`.
            """trap 'launcher_setup_failed "setup failed with status $?: $BASH_COMMAND"' ERR""",
            f"cd {shlex.quote(str(workdir))}",
            *(_with_failure_check(line) for line in setup),
        ]
    return [
        *lines,
        # `python -m` imports from the working directory first, so this runs the snapshot.
        f"cd {shlex.quote(str(supervisor.cwd))} || exit",
        *(f"export {name}={shlex.quote(value)}" for name, value in supervisor.env.items()),
        f"exec {shlex.join(supervisor.argv)}",
    ]
