"""Telling the user when a run writes through one of its snapshot's links, and so changes the checkout."""

import itertools
import os
import re
import stat
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from launcher.runs.snapshot.checkout_copy import MAX_FILE_BYTES, SCRIPT_SUFFIXES, is_environment
from launcher.runs.snapshot.locations import Snapshot
from launcher.runs.snapshot.own_files import Contents, recorded_contents
from launcher.runs.sweep import SWEEP_FILE
from launcher.spec.job import Job

MAX_WATCHED, MAX_WATCH_SECONDS = 5000, 1.0  # the limits on one look at everything that is linked
MAX_NOTICES = 10
# Python, uv and editors write these by themselves, and they hold no results.
UNWATCHED_NAMES = {
    "__pycache__",
    ".lock",
    ".idea",
    ".vscode",
    ".mypy_cache",
    ".pytest_cache",
    ".ruff_cache",
    ".DS_Store",
}
OUTPUT_NAME = re.compile(r"(.*[-_])?(out|outputs?|results?|logs?|checkpoints?|ckpts?|wandb|mlruns)", re.IGNORECASE)
# What stands before a path that a command writes: a redirection, a program, or an option such as --output-dir.
BEFORE_WRITTEN_PATH = (
    r"(>|\b(mkdir|touch|tee)( -\w+)* |(-o|\b(out|output|save|log)([-_]?(dir|path|file))?)[ =])\s*['\"]?"
)


def _outside_links(contents: Contents) -> list[str]:
    """Return the relative paths of the links that lead out of a snapshot."""
    return [name for name, value in contents.items() if isinstance(value, str) and value.startswith("/")]


def _remedy(link: Path, start: Path) -> str:
    """Return the sentence that says how each run gets its own version of what `link` leads to."""
    if is_environment(link) or link.suffix == ".egg-info":
        return "Install packages before you submit."
    if link.is_dir() and link.is_relative_to(start):
        return f"To give each run its own, add `outputs: [{link.relative_to(start)}]` to the job."
    return "To give each run its own, write to a path under ${run.dir}."


def warnings_before_start(jobs: list[Job], root: Path, start: Path, contents: Contents) -> list[str]:
    """Return a warning for each link in the new snapshot `root` that the commands of `jobs` will probably write to.

    This is a guess from names, and it leaves out folders that look like inputs. `LinkWatch` reports the real writes.
    """
    commands = {tuple(job.command) for job in jobs if job.command}
    if not commands:
        return []
    words = {word for command in commands for word in command}
    lines = {line for job in jobs for line in (*job.setup, *job.env.values())}
    text = "\n".join([*(" ".join(command) for command in commands), *lines, *_script_texts(words, start)])
    warnings = []
    for name in _outside_links(contents):
        link = root / name
        path = rf"(\./)?{re.escape(os.path.relpath(link, start))}(?![\w.-])"
        is_output = link.is_dir() and (OUTPUT_NAME.fullmatch(link.name) or _is_empty(link))
        is_named = is_output and re.search(rf"(?<![\w./-]){path}", text)
        if re.search(BEFORE_WRITTEN_PATH + path, text) or (is_named and (len(jobs) > 1 or _is_empty(link))):
            runs = "the runs of this sweep" if len(jobs) > 1 else "all runs of this checkout"
            warnings.append(
                f"{name} is a link to {contents[name]}, so {runs} share it and can overwrite each other's files. "
                + _remedy(link, start)
            )
    return warnings


def _script_texts(words: set[str], start: Path) -> list[str]:
    """Return the text of each script under `start` that one of a command's `words` names."""
    texts = []
    for name in {name for word in words for name in word.split() if name.endswith(SCRIPT_SUFFIXES)}:
        with suppress(OSError), (start / name).open(errors="replace") as file:
            texts.append(file.read(MAX_FILE_BYTES))
    return texts


def _is_empty(folder: Path) -> bool:
    """Return whether `folder` holds nothing but hidden files, such as .gitignore."""
    with suppress(OSError), os.scandir(folder) as entries:
        return all(entry.name.startswith(".") for entry in entries)
    return False


class LinkWatch:
    """Notes the state of what a snapshot's links lead to, so that `changes` can tell later what has been written.

    A linked data set can be huge, so the watch is limited to the entries nearest to each link, and in time.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        paths = (snapshot.root / name for name in _outside_links(recorded_contents(snapshot.root) or {}))
        self.links = [path for path in paths if path.name not in UNWATCHED_NAMES and path.is_symlink()]
        self.targets = [link.readlink() for link in self.links]
        self._states: dict[tuple[Path, Path], object] = {}  # by the link, and by the path behind the link
        # The links take turns, so that a huge folder does not use up the limits before a small one has been seen.
        turns = deque((link, deque([link])) for link in sorted(self.links, key=lambda link: not link.is_dir()))
        deadline = time.monotonic() + MAX_WATCH_SECONDS
        while turns and len(self._states) < MAX_WATCHED and time.monotonic() < deadline:
            link, waiting = turns.popleft()
            path = waiting.popleft()
            self._states[link, path] = state = _state_of(path)
            if isinstance(state, Listing):
                waiting.extend(path / name for name in state.names[: MAX_WATCHED - len(waiting)])
            if waiting:
                turns.append((link, waiting))

    def changes(self) -> list[str]:
        """Return a notice for each link behind which something has changed since this watch was created."""
        changed: dict[Path, Path] = {}
        deadline = time.monotonic() + 2 * MAX_WATCH_SECONDS
        for (link, path), state in self._states.items():
            if link not in changed and time.monotonic() < deadline and _state_of(path) != state:
                changed[link] = path
        # A link that the run has replaced with a file of its own no longer leads to the checkout.
        return self._notices([link for link in changed if link.is_symlink()])

    def written_since(self, seconds: float) -> list[str]:
        """Return a notice for each link behind which a file was written after the time `seconds`."""
        times = ((link, state.time_ns) for (link, _), state in self._states.items() if isinstance(state, FileState))
        return self._notices(list(dict.fromkeys(link for link, ns in times if seconds < ns / 1e9 <= time.time())))

    def _notices(self, links: list[Path]) -> list[str]:
        # Runs that overlap all see the same change, so none of them can tell which one made it.
        during = "this sweep, so one or more of its runs" if self.snapshot.shared else "this run, so the run"
        return [
            f"{link.relative_to(self.snapshot.root)} changed during {during} probably wrote there. It is a link to "
            f"{link.readlink()}, so all runs of this checkout share it and can overwrite each other's files. "
            + _remedy(link, self.snapshot.start)
            for link in links[:MAX_NOTICES]
        ]


class FileState(NamedTuple):
    time_ns: int
    size: int


class Listing(NamedTuple):
    names: list[str]  # the first of the folder's entries that are watched
    time_ns: int | None  # the folder's modification time, if it has too many entries to list


def _state_of(path: Path) -> FileState | Listing | None:
    """Return a value that changes when the file is written, or when the folder gains or loses an entry."""
    with suppress(OSError):
        status = path.stat()
        if not stat.S_ISDIR(status.st_mode):
            return FileState(status.st_mtime_ns, status.st_size) if stat.S_ISREG(status.st_mode) else None
        if _is_run(path):
            return None
        with os.scandir(path) as listing:
            entries = [entry for entry in itertools.islice(listing, MAX_WATCHED) if entry.name not in UNWATCHED_NAMES]
            is_whole = next(listing, None) is None
        names = sorted(entry.name for entry in entries if not (is_whole and entry.is_dir() and _is_run(entry.path)))
        return Listing(names, None if is_whole else status.st_mtime_ns)
    return None


def _is_run(folder: Path | str) -> bool:
    """Return whether `folder` is the directory of a run or a sweep, whose changes are its own."""
    return any(os.access(f"{folder}/{name}", os.F_OK) for name in ("attempts", SWEEP_FILE))
