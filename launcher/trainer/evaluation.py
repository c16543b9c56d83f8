"""A run whose whole work is one validation."""

import gc

from launcher.runtime.distributed.backend import Backend
from launcher.runtime.reporter import Reporter
from launcher.runtime.stop_request import StopRequest
from launcher.spec.job import Job
from launcher.trainer.data_scan import scan_data
from launcher.trainer.rank_context import build_rank_context, read_initial_weights


def evaluate(job: Job, backend: Backend, reporter: Reporter, stop: StopRequest) -> bool:
    """Returns whether it was finished."""
    job = job.changed(model={"new_head": False})
    stored = read_initial_weights(job, backend, reporter.notice)
    found = scan_data(job, backend, reporter, stop, ("val",), stored.facts if stored else None)
    rank = build_rank_context(job, backend, reporter, found, stored)
    gc.enable()
    position = stored.position if stored else {}
    if scores := rank.validate(stop):
        reporter.metrics("val", position.get("step", 0), position.get("epoch", 0.0), scores)
    return scores is not None
