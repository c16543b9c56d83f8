"""Train from one job file, on this machine or on a Slurm cluster. `__all__` is the whole Python API."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from launcher.api import Job, RequestError, Run, Status, load_job, submit

__all__ = ["Job", "RequestError", "Run", "Status", "load_job", "submit"]


def __getattr__(name: str) -> Any:
    # On first use, so that a process that needs one small module does not pay for the rest.
    if name not in __all__:
        raise AttributeError(f"module 'launcher' has no attribute {name!r}")
    from launcher import api

    return getattr(api, name)
