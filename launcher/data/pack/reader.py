"""Reading any sample of a pack with one system call."""

import bisect
import hashlib
import os
from itertools import accumulate
from pathlib import Path

import numpy as np

from launcher.data.folder import labels_for
from launcher.errors import RequestError
from launcher.spec.pack import Split

ROW = np.dtype([("offset", "<u8"), ("length", "<u4"), ("label", "<i4")])
MAX_OPEN = 512  # of the 1,024 files that a process usually may have
TAR_HEADER, TAR_NAME = 512, 100


class PackedImages:
    """Not memory-mapped: on a network file system, a failed read would then be a SIGBUS."""

    def __init__(self, root: Path, split: Split, classes: list[str], listed_in: str) -> None:
        assert split.index is not None
        content = (root / split.index.file).read_bytes()
        if hashlib.sha256(content).hexdigest() != split.index.sha256:
            raise RequestError(f"{root / split.index.file} is damaged. Copy it again, or pack the data anew.")
        self.root = root  # staging points it at the node's copy
        self._rows = np.frombuffer(content, ROW)
        self._files = [shard.file for shard in split.shards]
        self._ends = list(accumulate(shard.samples for shard in split.shards))
        self._open: dict[int, int] = {}
        label_of = labels_for(root, split.classes, classes, listed_in)
        self.labels = np.array([label_of[name] for name in split.classes], np.int32)[self._rows["label"]]

    def name(self, index: int) -> str:
        shard, offset = bisect.bisect(self._ends, index), int(self._rows[index]["offset"])
        try:
            member = os.pread(self._descriptor(shard), TAR_NAME, offset - TAR_HEADER).rstrip(b"\0")
        except OSError:
            member = b""
        return f"{member.decode(errors='replace')} (sample {index}, in {self._files[shard]})".lstrip()

    def read(self, index: int) -> bytes:
        offset, length, _ = self._rows.item(index)
        shard = bisect.bisect(self._ends, index)
        try:
            return os.pread(self._descriptor(shard), length, offset)
        except OSError as error:  # no fault of this image, which must not be replaced: a restart opens or stages anew
            raise RuntimeError(f"{self.root / self._files[shard]} could not be read: {error.strerror}") from None

    def _descriptor(self, shard: int) -> int:
        if shard not in self._open:
            if len(self._open) >= MAX_OPEN:
                os.close(self._open.popitem()[1])
            self._open[shard] = os.open(self.root / self._files[shard], os.O_RDONLY)
            if hasattr(os, "posix_fadvise"):  # reading ahead would fetch samples that another node needs
                os.posix_fadvise(self._open[shard], 0, 0, os.POSIX_FADV_RANDOM)
        return self._open[shard]
