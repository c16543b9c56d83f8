import pytest

from launcher.launch.schedulers.slurm.commands import parse_interruption

RUNNING = "JobState=RUNNING Reason=None Restarts=1 StartTime=2026-01-02T10:00:00 PreemptTime="


@pytest.mark.parametrize(
    ("shown", "why"),
    [
        ("", None),
        (RUNNING + "None", None),
        (RUNNING + "2026-01-01T10:00:00", None),
        (RUNNING + "2026-01-02T11:00:00", "preempted"),
        ("JobState=COMPLETING Reason=TimeLimit Restarts=1", "time_limit"),
        ("JobState=COMPLETING Reason=BeginTime Restarts=2", "preempted"),
        ("JobState=COMPLETING Reason=None Restarts=1", "cancelled"),
    ],
)
def test_scontrols_answer_tells_why_a_job_is_ending(shown, why):
    assert parse_interruption(shown, restarts=1) == why
