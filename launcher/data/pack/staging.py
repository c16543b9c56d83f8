"""A pack's copy on a node's own disk, which the node's ranks and later jobs share."""

import fcntl
import hashlib
import os
import shutil
from pathlib import Path

from launcher.errors import RequestError
from launcher.spec.pack import Pack, Part

SPARE = 0.05  # of the disk, left for others
CHUNK = 2**23


def place_for_copy(disk: Path, pack: Pack, shards: list[Part]) -> Path:
    """Raises OSError if the shards that are not there yet would not fit."""
    if not disk.is_dir():
        raise OSError(f"{disk} is not a folder")
    own = disk / f"launcher-{os.getuid()}"
    own.mkdir(mode=0o700, exist_ok=True)
    if own.lstat().st_uid != os.getuid():
        raise OSError(f"{own} is another user's")
    (folder := own / pack.identity).mkdir(exist_ok=True)
    missing = sum(shard.bytes for shard in shards if not _is_there(folder, shard))
    total, _, free = shutil.disk_usage(folder)
    if missing and missing > free - SPARE * total:
        spare = f"{max(0, free - SPARE * total) / 1e9:.1f} GB to spare"
        raise OSError(f"{disk} has {spare}, and the copy needs {missing / 1e9:.1f} GB")
    return folder


def copy_shard(shard: Part, root: Path, folder: Path) -> bool:
    """Returns whether it had to be copied. It gets its name only once its checksum has matched."""
    with (folder / f".{shard.file}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # another job may be at it
        if _is_there(folder, shard):
            os.utime(folder / shard.file)  # sites clean their disks by age
            return False
        partial, digest = folder / f".{shard.file}.partial", hashlib.sha256()
        try:
            with (root / shard.file).open("rb") as source, partial.open("wb") as target:
                while chunk := source.read(CHUNK):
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


def _is_there(folder: Path, shard: Part) -> bool:
    return (file := folder / shard.file).exists() and file.stat().st_size == shard.bytes
