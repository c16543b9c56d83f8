import pytest

from launcher.launch.schedulers.slurm.commands import parse_state
from launcher.runs.state import SchedulerState, derive_state

STARTED = {"event": "attempt_started"}
COMPLETED = {"event": "ended", "state": "completed"}
REQUEUED = {"event": "requeued"}
TERMINATED = {"event": "ended", "state": "cancelled", "by_slurm": True}


@pytest.mark.parametrize(
    ("events", "scheduler", "cancel_asked", "has_log", "state"),
    [
        ([], parse_state("PENDING", "Priority"), False, False, "pending"),
        ([], SchedulerState("gone"), False, False, "cancelled"),
        ([], SchedulerState("gone"), False, True, "failed"),
        ([STARTED], SchedulerState("unknown"), False, True, "running"),
        ([STARTED], SchedulerState("gone"), False, True, "failed"),
        ([STARTED], SchedulerState("gone"), True, True, "cancelled"),
        ([STARTED], parse_state("CANCELLED by 123"), False, True, "cancelled"),
        ([STARTED], parse_state("NODE_FAIL"), False, True, "failed"),
        ([STARTED, COMPLETED], parse_state("COMPLETING"), True, True, "completed"),
        ([STARTED, TERMINATED], parse_state("REQUEUED"), False, True, "pending"),
        ([STARTED, TERMINATED], parse_state("TIMEOUT"), False, True, "failed"),
        ([STARTED, TERMINATED], SchedulerState("gone"), False, True, "cancelled"),
        ([STARTED, TERMINATED], SchedulerState("unknown"), False, True, "pending"),
        ([STARTED], parse_state("SUSPENDED"), False, True, "pending"),
        ([STARTED], parse_state("COMPLETED"), False, True, "failed"),
        ([], parse_state("COMPLETED"), False, True, "failed"),
        ([], SchedulerState("unknown"), True, False, "pending"),
        ([STARTED, REQUEUED], SchedulerState("unknown"), False, True, "pending"),
        ([STARTED, REQUEUED], SchedulerState("gone"), False, True, "failed"),
        ([STARTED, TERMINATED, STARTED], parse_state("RUNNING"), False, True, "running"),
    ],
)
def test_the_state_follows_from_the_events_and_the_owner(events, scheduler, cancel_asked, has_log, state):
    assert derive_state(events, scheduler, cancel_asked, has_log)[0] == state
