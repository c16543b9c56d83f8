"""Choosing the mode of a copy, so that nobody can read the copy who could not read the original."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from launcher.runs import files

OWNER, GROUP, OTHERS = 0o700, 0o070, 0o007


def mode_for_copy(original: Path, group: int) -> int:
    """Return the permission bits for a copy of the file or folder `original`, if the copy belongs to `group`."""
    status = original.stat()
    mode = status.st_mode & 0o777
    if status.st_gid == group and not _has_access_list(original):
        return mode
    # The group's bits would apply to other people than before, so they keep only what everyone was allowed.
    everyone = mode & mode >> 3 & OTHERS
    return mode & OWNER | everyone << 3 | everyone


def mask_of_parents(original: Path, group: int) -> int:
    """Return a mask that removes the bits of those users who cannot enter all the folders above `original`."""
    mask = 0o777
    for folder in original.resolve().parents:
        mask &= mask_of_users_with(mode_for_copy(folder, group), os.X_OK)
    return mask


def mask_of_users_with(mode: int, access: int) -> int:
    """Return a mask with all bits of the owner, and of the group and the others if `mode` gives them `access`."""
    return OWNER | (GROUP if mode >> 3 & access == access else 0) | (OTHERS if mode & access == access else 0)


def replace_derived_file(path: Path, content: bytes, sources: Iterable[Path], durable: bool = True) -> None:
    """Create or replace a file atomically, so that only the users who can read all its `sources` can read it."""
    mask, group = 0o777, path.parent.stat().st_gid
    for source in set(sources):
        try:
            mask &= mask_of_users_with(mode_for_copy(source, group), os.R_OK) & mask_of_parents(source, group)
        except OSError:  # A temporary file has been removed, so nothing says that it was public.
            mask = OWNER
    scratch = files.temporary_sibling(path)
    try:
        scratch.touch(0o666 & mask)
        files.write_file(scratch, content, durable)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def _has_access_list(path: Path) -> bool:
    """Return whether `path` has a POSIX access control list. Its mode then does not show what its group may do."""
    with suppress(OSError, AttributeError):  # macOS has no listxattr
        return "system.posix_acl_access" in os.listxattr(path)
    return False
