"""How runs are described to people. Standard output is kept for a command's answer."""

import shlex
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from launcher.launch.schedulers import scheduler_named
from launcher.runs.directory import RunDirectory, Submission
from launcher.runs.failures.explanation import Explanation
from launcher.runs.state import Status
from launcher.runs.sweep import Sweep
from launcher.spec.parse.units import format_roughly

WIDTH = 120


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def print_notices(submission: Submission) -> None:
    for event in submission.events():
        if event["event"] == "notice":
            say(event["message"])


def short(path: Path | str) -> str:
    """From the working directory, if it is below that."""
    return str(Path(path).relative_to(Path.cwd()) if Path.cwd() in Path(path).parents else path)


def command_for(verb: str, run: RunDirectory | Sweep) -> str:
    return f"python -m launcher {verb} {shlex.quote(short(run.path))}"


def job_label(submission: Submission) -> str | None:
    """Return a text like `Slurm job 123`, or None if the submission is a process of this machine."""
    owner = submission.owner()
    return owner.job_id and f"{scheduler_named(owner.scheduler_name).title} job {owner.job_id}"


def headline(status: Status) -> str:
    steps = f" at step {status.step} of {status.total_steps}" if status.total_steps else ""
    steps = steps or (f" at step {status.step}" if status.step else "")
    return f"{status.name}: {status.state}{steps}{f': {status.reason}' if status.reason else ''}"


def figures(status: Status) -> dict[str, str]:
    """Empty where they are not known."""
    speed, left, best = status.samples_per_second, status.seconds_left, status.best_score
    return {
        "step": f"{status.step}/{status.total_steps}" if status.total_steps else str(status.step or ""),
        "samples/s": "" if speed is None else f"{speed:.0f}",
        "left": "" if left is None else format_roughly(left),
        "best": "" if best is None else f"{status.score} {best:.2f}",
    }


def table(rows: Sequence[dict[str, str]]) -> str:
    """Without the columns that are empty."""
    names = [name for name in {name: None for row in rows for name in row} if any(row.get(name) for row in rows)]
    lines = [names, *([row.get(name, "") for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def explanation_lines(found: Explanation) -> list[str]:
    """A screen at most."""

    def field(name: str, text: str) -> list[str]:
        options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False, "max_lines": 4}
        return textwrap.wrap(text, WIDTH, initial_indent=f"{name:9}", subsequent_indent=" " * 9, **options)

    place = [f"{name} {value}" for name in ("rank", "node", "attempt") if (value := getattr(found, name)) is not None]
    quoted = [f"{'':9}| {line[: WIDTH + 40]}" for line in found.lines]
    return [
        *field("cause", found.cause + (f" ({', '.join(place)})" if place else "")),
        *field("what", found.summary),
        *([*field("log", short(found.log)), *quoted] if found.log and quoted else []),
        *(line for earlier in found.earlier for line in field("earlier", textwrap.shorten(earlier, WIDTH - 9))),
        *field("advice", found.advice),
    ]
