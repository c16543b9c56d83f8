"""The snapshot: the copy of the code that a run executes, so that later edits do not reach the run."""

from launcher.runs.snapshot.locations import Snapshot, checkout_of
from launcher.runs.snapshot.own_files import last_output_ns
from launcher.runs.snapshot.taking import borrow_snapshot, share_snapshot, take_snapshot, take_sweep_snapshot

__all__ = [
    "Snapshot",
    "borrow_snapshot",
    "checkout_of",
    "last_output_ns",
    "share_snapshot",
    "take_snapshot",
    "take_sweep_snapshot",
]
