"""The copy of a sweep's snapshot in which one run of the sweep works.

The run's `code` passes through three forms, so that only unfinished runs take up space:

- While the run is queued, `code` is a link to the sweep's snapshot.
- When the run starts, `code` becomes a folder with real copies, so nothing that the run writes can reach another run.
- When the run completes, each file that it has not changed becomes a hard link to the sweep's file.

The launcher package always stays a link. The batch script runs this file, which imports only Python's own library.
"""

import filecmp
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

PACKAGE = "launcher"


def shared_snapshot(code: Path) -> Path | None:
    """Return the sweep's snapshot that the run's folder `code` depends on, or None if it depends on none."""
    return (code / PACKAGE).resolve().parent if code.is_symlink() or (code / PACKAGE).is_symlink() else None


def link_or_copy(source: Path | str, target: Path | str) -> None:
    """Make `target` a hard link to `source`, or a copy on a file system that has no hard links."""
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)


def build(shared: Path, target: Path, copy_file: Callable[[str, str], object]) -> None:
    """Create the folder `target`, beside a run's `code`, with the contents of the snapshot `shared`."""
    target.mkdir(mode=0o700)  # copytree sets the real mode last, when the private files have their modes too
    (target / PACKAGE).symlink_to(os.path.relpath(shared / PACKAGE, target.resolve()))

    def skipped(folder: str, names: list[str]) -> list[str]:
        return [PACKAGE] if folder == str(shared) else []

    shutil.copytree(shared, target, symlinks=True, ignore=skipped, copy_function=copy_file, dirs_exist_ok=True)


def replacement_for(code: Path) -> Path:
    """Return the path at which a complete new snapshot waits while the earlier `code` is being moved away."""
    return code.with_name(f".{code.name}.new")


def finish_replacement(code: Path) -> None:
    """If `code` has been moved away, put its replacement there. A killed process may have done only the first step."""
    if not os.path.lexists(code):
        with suppress(FileNotFoundError):
            replacement_for(code).rename(code)


def make_private(code: Path) -> None:
    """Give the run real copies of all the user's files in `code`. This can be repeated, and killed at any moment."""
    finish_replacement(code)
    if not (shared := shared_snapshot(code)):
        return
    if code.is_symlink():
        shutil.rmtree(replacement_for(code), ignore_errors=True)
        build(shared, replacement_for(code), shutil.copy2)
        code.unlink()
        finish_replacement(code)
        return
    for _, own in _file_pairs(shared, code):
        if own.stat().st_nlink > 1:
            _replace(own, own, shutil.copy2)


def share_unchanged_files(code: Path, shared: Path) -> None:
    """Replace each file of a completed run's `code` that still equals its original in `shared` with a hard link."""
    with suppress(OSError):  # Without hard links, the run keeps its copies.
        for original, own in _file_pairs(shared, code):
            before, after = original.stat(), own.stat()
            untouched = (before.st_mode, before.st_mtime_ns) == (after.st_mode, after.st_mtime_ns)
            if untouched and filecmp.cmp(original, own, shallow=False):
                _replace(own, original, os.link)


def _file_pairs(shared: Path, code: Path, is_root: bool = True) -> Iterator[tuple[Path, Path]]:
    """Yield each of the user's files in `shared` with the file of the same name in `code`. Links are not followed."""
    for original in shared.iterdir():
        own = code / original.name
        if original.is_symlink() or own.is_symlink() or (is_root and original.name == PACKAGE):
            continue
        if original.is_dir() and own.is_dir():
            yield from _file_pairs(original, own, is_root=False)
        elif original.is_file() and own.is_file():
            yield original, own


def _replace(target: Path, source: Path, create: Callable[[Path, Path], object]) -> None:
    """Replace `target` atomically with the file that `create` makes from `source`."""
    scratch = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        create(source, scratch)
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


if __name__ == "__main__":
    try:
        make_private(Path(sys.argv[1]))
    except OSError as error:
        sys.exit(f"The sweep's snapshot could not be copied to {sys.argv[1]}: {str(error)[:500]}")
