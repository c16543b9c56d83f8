"""Train from one job file, on this machine or on a Slurm cluster. `__all__` is the whole Python API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from launcher.api import Job, RequestError, Run, Status, load_job, submit
    from launcher.script import heartbeat, should_stop

__all__ = ["Job", "RequestError", "Run", "Status", "heartbeat", "load_job", "should_stop", "submit"]


def __getattr__(name: str) -> Any:
    """Import a name of the API on first use, so that a process that needs one small module does not load the rest."""
    if name not in __all__:
        raise AttributeError(f"module 'launcher' has no attribute {name!r}")
    module = "launcher.script" if name in ("heartbeat", "should_stop") else "launcher.api"
    return getattr(importlib.import_module(module), name)
