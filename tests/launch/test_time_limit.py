"""When the ranks are told to stop, for the time limit that a job has really been given."""

import time

import pytest
from driving import write_job

from launcher import load_job
from launcher.launch.time_limit import TimeLimit, requested_lead


@pytest.mark.parametrize(
    ("asked", "limit", "left", "signalled", "stops"),
    [
        ("null", 120, 100, False, False),
        ("null", 120, 29, False, True),
        ("null", 86400, 149, False, True),  # A site's long default still leaves stop_timeout to save.
        ("1h", 120, 100, True, False),  # The site has cut the limit, so Slurm warns at once.
        ("1h", 120, 29, False, True),
        ("1h", 3600, 3000, True, True),  # The user has sent the warning.
    ],
)
def test_the_lead_fits_the_real_limit(asked, limit, left, signalled, stops):
    job, end = load_job(write_job("job.yaml"), [f"resources.time={asked}"]), time.time() + left
    assert TimeLimit(job, (end - limit, end), lambda: (end - limit, end)).update(signalled) == stops
    assert asked != "null" or requested_lead(job) <= 30


def test_a_job_that_is_given_more_time_goes_on():
    periods = iter([(time.time() - 3600, time.time()), (time.time() - 3600, time.time() + 3600)])
    assert not TimeLimit(load_job(write_job("job.yaml")), next(periods), lambda: next(periods)).update(signalled=False)
