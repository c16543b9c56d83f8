"""Reading any sample of a pack with one system call."""

import bisect
import hashlib
import os
from itertools import accumulate
from pathlib import Path

import numpy as np

from launcher.data.folder import match_class_folders
from launcher.errors import RequestError
from launcher.spec.pack import Split

# A split's index file has one such row for each sample. The offset is within the sample's shard.
INDEX_ROW = np.dtype([("offset", "<u8"), ("length", "<u4"), ("label", "<i4")])
MAX_OPEN_SHARDS = 512  # A process may usually have 1,024 open files.
TAR_HEADER_BYTES, TAR_NAME_BYTES = 512, 100


class PackedImages:
    """The images of one split of a pack, by index, and their labels, which are indices into `classes`.

    `listed_in` names where `classes` came from, for error messages. The shards are not memory-mapped, because on a
    network file system a failed read would then be a SIGBUS.
    """

    def __init__(self, root: Path, split: Split, classes: list[str], listed_in: str) -> None:
        assert split.index is not None
        content = (root / split.index.file).read_bytes()
        if hashlib.sha256(content).hexdigest() != split.index.sha256:
            raise RequestError(f"{root / split.index.file} is damaged. Copy it again, or pack the data anew.")
        self.root = root  # Staging changes this to the node's local copy.
        self._rows = np.frombuffer(content, INDEX_ROW)
        self._files = [shard.file for shard in split.shards]
        self._shard_ends = list(accumulate(shard.samples for shard in split.shards))
        self._descriptors: dict[int, int] = {}
        label_of = match_class_folders(root, split.classes, classes, listed_in)
        self.labels = np.array([label_of[name] for name in split.classes], np.int32)[self._rows["label"]]

    def name(self, index: int) -> str:
        """Return what to call the sample in messages: the name in its tar header, its index and its shard."""
        shard, offset = bisect.bisect(self._shard_ends, index), int(self._rows[index]["offset"])
        try:
            member = os.pread(self._open_shard(shard), TAR_NAME_BYTES, offset - TAR_HEADER_BYTES).rstrip(b"\0")
        except OSError:
            member = b""
        return f"{member.decode(errors='replace')} (sample {index}, in {self._files[shard]})".lstrip()

    def read(self, index: int) -> bytes:
        offset, length, _ = self._rows.item(index)
        shard = bisect.bisect(self._shard_ends, index)
        try:
            return os.pread(self._open_shard(shard), length, offset)
        except OSError as error:
            # An OSError would mark this image as unreadable and replace it, although the fault is the shard's.
            # A RuntimeError ends the attempt, and the restart opens or stages the shard again.
            raise RuntimeError(f"{self.root / self._files[shard]} could not be read: {error.strerror}") from None

    def _open_shard(self, shard: int) -> int:
        """Return a file descriptor for the shard with this number, which is opened on first use and then cached."""
        if shard not in self._descriptors:
            if len(self._descriptors) >= MAX_OPEN_SHARDS:
                os.close(self._descriptors.popitem()[1])
            self._descriptors[shard] = os.open(self.root / self._files[shard], os.O_RDONLY)
            if hasattr(os, "posix_fadvise"):  # Read-ahead would fetch samples that only other nodes need.
                os.posix_fadvise(self._descriptors[shard], 0, 0, os.POSIX_FADV_RANDOM)
        return self._descriptors[shard]
