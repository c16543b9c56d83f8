"""The copy of a sweep's snapshot in which one run of the sweep works.

The run's `code` passes through three forms, so that only unfinished runs take up space:

- While the run is queued, `code` is a link to the sweep's snapshot.
- When the run starts, `code` becomes a folder with real copies, so nothing that the run writes can reach another run.
- When the run completes, most files that it has not changed become hard links to read-only copies, which only the
  completed runs share. No run starts from those copies.

The launcher package always stays a link. The batch script runs this file, which imports only Python's own library.
"""

import filecmp
import hashlib
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

PACKAGE = "launcher"
READ_ONLY_COPIES = "read-only"  # the folder, beside a sweep's snapshot, with the files that its completed runs share
WRITE_BITS = 0o222
# A completed run keeps its own copies of its smallest data files, up to these totals, since a later job may edit them.
MAX_KEPT_FILES, MAX_KEPT_BYTES = 100, 2**20
SOURCE_SUFFIXES = {".py", ".pyx", ".sh", ".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh", ".f90", ".rs", ".jl", ".r"}


def is_source(path: Path) -> bool:
    """Return whether the name of the file `path` marks it as source code rather than data."""
    return path.suffix.lower() in SOURCE_SUFFIXES or path.name in ("Makefile", "CMakeLists.txt")


def shared_snapshot(code: Path) -> Path | None:
    """Return the sweep's snapshot that the run's folder `code` depends on, or None if it depends on none."""
    return (code / PACKAGE).resolve().parent if code.is_symlink() or (code / PACKAGE).is_symlink() else None


def link_or_copy(source: Path | str, target: Path | str) -> None:
    """Make `target` a hard link to `source`, or a copy on a file system that has no hard links."""
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)


def build(shared: Path, target: Path) -> None:
    """Create the folder `target`, beside a run's `code`, with the contents of the snapshot `shared`."""
    target.mkdir(mode=0o700)  # copytree sets the real mode last, when the private files have their modes too
    (target / PACKAGE).symlink_to(os.path.relpath(shared / PACKAGE, target.resolve()))

    def skipped(folder: str, names: list[str]) -> list[str]:
        return [PACKAGE] if folder == str(shared) else []

    shutil.copytree(shared, target, symlinks=True, ignore=skipped, dirs_exist_ok=True)


def replacement_for(code: Path) -> Path:
    """Return the path at which a complete new snapshot waits while the earlier `code` is being moved away."""
    return code.with_name(f".{code.name}.new")


def finish_replacement(code: Path) -> None:
    """If `code` has been moved away, put its replacement there. A killed process may have done only the first step."""
    if not os.path.lexists(code):
        with suppress(FileNotFoundError):
            replacement_for(code).rename(code)


def unshare_files(code: Path) -> None:
    """Give the run real copies of all the user's files in `code`. This can be repeated, and killed at any moment."""
    finish_replacement(code)
    if not (shared := shared_snapshot(code)):
        return
    if code.is_symlink():
        shutil.rmtree(replacement_for(code), ignore_errors=True)
        build(shared, replacement_for(code))
        code.unlink()
        finish_replacement(code)
        return
    for original, own in _file_pairs(shared, code):
        if own.stat().st_nlink > 1:
            _replace(own, own, shutil.copy2)
        if own.stat().st_mode == original.stat().st_mode & ~WRITE_BITS:
            shutil.copymode(original, own)


def share_unchanged_files(code: Path, shared: Path, outputs: set[Path]) -> None:
    """Replace the files of a completed run's `code` that equal their originals in `shared` with read-only hard links.

    The run keeps its copies of the files in its `outputs` folders, and of its smallest data files.
    """
    with suppress(OSError):  # Without hard links, the run keeps its copies.
        pairs = [pair for pair in _file_pairs(shared, code) if not outputs.intersection(pair[1].parents)]
        kept_files = kept_bytes = 0
        for original, own in sorted(pairs, key=lambda pair: pair[0].stat().st_size):
            before, after = original.stat(), own.stat()
            if not is_source(own) and kept_files < MAX_KEPT_FILES and kept_bytes + before.st_size <= MAX_KEPT_BYTES:
                kept_files, kept_bytes = kept_files + 1, kept_bytes + before.st_size
            elif (before.st_mode, before.st_mtime_ns) == (after.st_mode, after.st_mtime_ns):
                copy = _read_only_copy(original, shared)
                if filecmp.cmp(copy, own, shallow=False):
                    _replace(own, copy, os.link)


def _read_only_copy(original: Path, shared: Path) -> Path:
    """Return the read-only copy of the file `original` in the snapshot `shared`, and create it if there is none."""
    name = hashlib.sha256(os.fsencode(original.relative_to(shared))).hexdigest()
    copy = shared.with_name(READ_ONLY_COPIES) / name
    if not copy.exists():
        copy.parent.mkdir(mode=0o700, exist_ok=True)  # The original may be in a private folder.
        _replace(copy, original, shutil.copy2)
    if (mode := copy.stat().st_mode) & WRITE_BITS:
        copy.chmod(mode & ~WRITE_BITS)
    return copy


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
        unshare_files(Path(sys.argv[1]))
    except OSError as error:
        sys.exit(f"The sweep's snapshot could not be copied to {sys.argv[1]}: {str(error)[:500]}")
