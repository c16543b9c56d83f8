"""A run whose whole work is one validation."""

import gc

from launcher.runtime.distributed.backend import Backend
from launcher.runtime.reporter import Journal
from launcher.runtime.stop_request import StopRequest
from launcher.spec.job import Job
from launcher.trainer.data_scan import survey
from launcher.trainer.rank_context import assemble, initial_weights


def evaluate(job: Job, backend: Backend, journal: Journal, stop: StopRequest) -> bool:
    """Returns whether it was finished."""
    job = job.changed(model={"new_head": False})
    stored = initial_weights(job, backend, journal.notice)
    found = survey(job, backend, journal, stop, ("val",), stored.facts if stored else None)
    rank = assemble(job, backend, journal, found, stored)
    gc.enable()
    position = stored.position if stored else {}
    if scores := rank.validate(stop):
        journal.metrics("val", position.get("step", 0), position.get("epoch", 0.0), scores)
    return scores is not None
