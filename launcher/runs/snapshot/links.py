"""Telling the user when a run writes through one of its snapshot's links, and so changes the checkout."""

import os
import re
from contextlib import suppress
from pathlib import Path

from launcher.runs.snapshot.checkout_copy import MAX_FILE_BYTES, SCRIPT_SUFFIXES
from launcher.runs.snapshot.own_files import Contents
from launcher.spec.job import Job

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
