import pytest

from launcher.launch.schedulers.slurm.commands import view_from
from launcher.runs.state import SchedulerState, derive

STARTED = {"event": "attempt_started"}
COMPLETED = {"event": "ended", "state": "completed"}
TERMINATED = {"event": "ended", "state": "cancelled", "by_slurm": True}


@pytest.mark.parametrize(
    ("events", "view", "cancel_asked", "has_log", "state"),
    [
        ([], view_from("PENDING", "Priority"), False, False, "pending"),
        ([], SchedulerState("gone"), False, False, "cancelled"),
        ([], SchedulerState("gone"), False, True, "failed"),
        ([STARTED], SchedulerState("unknown"), False, True, "running"),
        ([STARTED], SchedulerState("gone"), False, True, "failed"),
        ([STARTED], SchedulerState("gone"), True, True, "cancelled"),
        ([STARTED], view_from("CANCELLED by 123"), False, True, "cancelled"),
        ([STARTED], view_from("NODE_FAIL"), False, True, "failed"),
        ([STARTED, COMPLETED], view_from("COMPLETING"), True, True, "completed"),
        ([STARTED, TERMINATED], view_from("REQUEUED"), False, True, "pending"),
        ([STARTED, TERMINATED], view_from("TIMEOUT"), False, True, "failed"),
        ([STARTED, TERMINATED], SchedulerState("gone"), False, True, "cancelled"),
        ([STARTED, TERMINATED, STARTED], view_from("RUNNING"), False, True, "running"),
    ],
)
def test_the_state_follows_from_the_events_and_the_owner(events, view, cancel_asked, has_log, state):
    assert derive(events, view, cancel_asked, has_log)[0] == state
