"""Staging: copying a pack to a node's local disk, where the node's ranks and later jobs share the copy."""

import fcntl
import hashlib
import os
import shutil
from pathlib import Path

from launcher.errors import RequestError
from launcher.spec.pack import Pack, PackFile

RESERVED_FRACTION = 0.05  # This much of the disk is left free for others.
CHUNK_BYTES = 2**23


def make_staging_folder(disk: Path, pack: Pack, shards: list[PackFile]) -> Path:
    """Create and return the folder on `disk` for this user's copy of the pack.

    Raise OSError if `disk` cannot be used, or if the `shards` that are not copied yet would not fit.
    """
    if not disk.is_dir():
        raise OSError(f"{disk} is not a folder")
    user_folder = disk / f"launcher-{os.getuid()}"
    user_folder.mkdir(mode=0o700, exist_ok=True)
    if user_folder.lstat().st_uid != os.getuid():
        raise OSError(f"{user_folder} belongs to another user")
    (folder := user_folder / pack.identity).mkdir(exist_ok=True)
    needed = sum(shard.bytes for shard in shards if not _is_copied(folder, shard))
    total, _, free = shutil.disk_usage(folder)
    if needed and needed > free - RESERVED_FRACTION * total:
        spare = f"{max(0, free - RESERVED_FRACTION * total) / 1e9:.1f} GB to spare"
        raise OSError(f"{disk} has {spare}, and the copy needs {needed / 1e9:.1f} GB")
    return folder


def copy_shard(shard: PackFile, root: Path, folder: Path) -> bool:
    """Copy a shard from the pack at `root` into `folder`, and return True, or return False if it is there already.

    The copy gets its final name only after its checksum has matched.
    """
    with (folder / f".{shard.file}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Another job may be copying the same shard.
        if _is_copied(folder, shard):
            os.utime(folder / shard.file)  # Sites delete old files from local disks, so mark the copy as fresh.
            return False
        partial, digest = folder / f".{shard.file}.partial", hashlib.sha256()
        try:
            with (root / shard.file).open("rb") as source, partial.open("wb") as target:
                while chunk := source.read(CHUNK_BYTES):
                    digest.update(chunk)
                    target.write(chunk)
                target.flush()
                os.fsync(target.fileno())
            if digest.hexdigest() != shard.sha256:
                raise RequestError(f"{root / shard.file} is damaged. Copy it again, or pack the data anew.")
            partial.rename(folder / shard.file)
        finally:
            partial.unlink(missing_ok=True)
    return True


def _is_copied(folder: Path, shard: PackFile) -> bool:
    return (file := folder / shard.file).exists() and file.stat().st_size == shard.bytes
