"""What a rank finds out once, however many models it then builds: its device, and the data."""

from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch

from launcher.data.pack.reader import PackedImages
from launcher.runtime.distributed.backend import Backend
from launcher.runtime.distributed.device import choose_device
from launcher.runtime.distributed.parallel_map import with_help
from launcher.runtime.reporter import Journal
from launcher.runtime.stop_request import StopRequest
from launcher.spec.job import Job
from launcher.tasks import task_named
from launcher.tasks.task import Facts
from launcher.trainer.staging import staged_root


@dataclass(frozen=True)
class Findings:
    device: torch.device
    facts: Facts
    sources: dict[str, Any]  # by split


def survey(
    job: Job, backend: Backend, journal: Journal, stop: StopRequest, splits: tuple[str, ...], known: Facts | None
) -> Findings:
    """`known` matters on rank 0 only."""
    device = choose_device(job.resources.gpus_per_node > 0, backend, journal.notice)
    look = partial(task_named(job.task).survey, job, splits, known, journal.notice)
    with journal.busy():
        facts, sources = with_help(backend, journal, stop, look)
    journal.beat()
    if copy := staged_root(job.data, splits, backend, journal, stop):
        for source in sources.values():
            cast(PackedImages, source).root = copy
    return Findings(device, facts, sources)
