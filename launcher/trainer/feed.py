"""A rank's batches, and the count of the files that could not be read."""

from collections.abc import Generator, Iterable
from contextlib import closing
from pathlib import Path

import torch

from launcher.data.loader import Dataset, auto_workers, load
from launcher.data.sampler import BatchRequest
from launcher.errors import UnrecoverableError
from launcher.runtime.distributed.backend import Backend
from launcher.runtime.hooks.hook import Hook
from launcher.runtime.learner import Batch
from launcher.runtime.reporter import Reporter
from launcher.spec.options.training import GENERATED, Data
from launcher.spec.pack import MANIFEST, read_manifest


class BatchFeed(Hook):
    def __init__(self, data: Data, packs: bool, device: torch.device, backend: Backend, reporter: Reporter) -> None:
        """`packs`: the task can read packed data."""
        self.workers = auto_workers(backend.world.cpus, device) if data.workers == "auto" else data.workers
        self._limit, self._device, self._backend, self._reporter = data.max_unreadable, device, backend, reporter
        self._data, self._packs = data, packs
        if data.decode == "gpu" and device.type != "cuda":
            reporter.notice("data.decode is gpu, but there is none. The CPU decodes.")
        self._known: set[str] = set()
        self._news: dict[str, str] = {}

    def batches(
        self, dataset: Dataset, batch_requests: Iterable[BatchRequest], room: int
    ) -> Generator[Batch, None, None]:
        with closing(load(dataset, batch_requests, room, self.workers, self._device)) as loaded:
            for tensors, unreadable in loaded:
                self._news |= {name: why for name, why in unreadable.items() if name not in self._known}
                yield tensors

    def speed_advice(self) -> str:
        """What would feed the ranks faster."""
        data, cpus, root = self._data, self._backend.world.cpus, Path(str(self._data.root))
        ways = [f"raise resources.cpus_per_rank (a rank has {cpus}, and {self.workers} loader workers)"]
        if self.workers < cpus - 1:
            ways.insert(0, f"set data.workers={min(cpus - 1, 2 * self.workers + 1)}")
        if self._packs and data.root != GENERATED and self._backend.world.is_rank_zero:
            packed = (root / MANIFEST).exists()
            if not packed or read_manifest(root / MANIFEST).encoding.kind == "original":
                ways.insert(0, "use `launcher data pack SRC DEST --short-side 375`")
            if packed and not data.stage:
                ways.insert(0, "set data.stage=auto")
        return f"To feed it faster: {'; or '.join(ways)}."

    def before_update(self, step: int) -> None:
        self.count_unreadable()

    def count_unreadable(self) -> int:
        """Over all ranks, each file once. Raises past the limit."""
        if self._backend.any([bool(self._news)])[0]:
            news = {name: why for found in self._backend.gather(self._news) for name, why in found.items()}
            for name, why in sorted(news.items()):
                self._known.add(name)
                count = f"{len(self._known)} so far, of {self._limit} allowed"
                self._reporter.notice(f"{name} is unreadable ({why}), and was replaced: {count}.")
                if len(self._known) > self._limit:
                    raise UnrecoverableError(
                        f"More than {self._limit} files are unreadable; the last is {name} ({why}). "
                        "Repair or remove them, or resume with a higher data.max_unreadable."
                    )
            self._news = {}
        return len(self._known)
