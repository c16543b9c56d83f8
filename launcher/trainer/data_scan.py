"""What a rank finds out once, however many models it then builds: its device, and the data."""

from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch

from launcher.data.pack.reader import PackedImages
from launcher.runtime.distributed.backend import Backend
from launcher.runtime.distributed.device import choose_device
from launcher.runtime.distributed.parallel_map import map_across_ranks
from launcher.runtime.reporter import Reporter
from launcher.runtime.stop_request import StopRequest
from launcher.spec.job import Job
from launcher.tasks.task import DataFacts, task_named
from launcher.trainer.staging import staged_root


@dataclass(frozen=True)
class DataScan:
    device: torch.device
    facts: DataFacts
    sources: dict[str, Any]  # by split


def scan_data(
    job: Job, backend: Backend, reporter: Reporter, stop: StopRequest, splits: tuple[str, ...], known: DataFacts | None
) -> DataScan:
    """`known` matters on rank 0 only."""
    device = choose_device(job.resources.gpus_per_node > 0, backend, reporter.notice)
    look = partial(task_named(job.task).scan_data, job, splits, known, reporter.notice)
    with reporter.busy():
        facts, sources = map_across_ranks(backend, reporter, stop, look)
    reporter.beat()
    if copy := staged_root(job.data, splits, backend, reporter, stop):
        for source in sources.values():
            cast(PackedImages, source).root = copy
    return DataScan(device, facts, sources)
