import random

import pytest

from launcher.spec.parse import units


@pytest.mark.parametrize(
    ("text", "minutes"),
    {
        "90": 90,
        "UNLIMITED": 0,
        "2-12": 3600,
        "1-00:00:00": 1440,
        "1-2:03": 1563,
        "0:00:01": 1,
        "90m": 90,
        "1.1h": 66,
        "1h 30 min": 90,
    }.items(),
)
def test_a_time_limit_is_read_as_slurm_reads_it(text, minutes):
    assert units.parse_time_limit(text) == minutes


@pytest.mark.parametrize("text", ["12:00", "0m", "-5", "soon", "1.5", ""])
def test_an_unclear_time_limit_is_refused(text):
    with pytest.raises(ValueError, match=r"Write"):
        units.parse_time_limit(text)


@pytest.mark.parametrize("text", ["480G", "480GB", "480GiB", "480 gb", "491520M"])
def test_spellings_of_memory_agree(text):
    assert units.parse_memory(text) == 480 * 1024


def test_what_is_written_reads_back():
    rng = random.Random(0)
    for _ in range(500):
        number = rng.choice([1, 60, 1024, 1440]) * rng.randrange(1, 5000)
        assert units.parse_time_limit(units.format_time_limit(number)) == number
        assert units.parse_memory(units.format_memory(number)) == number
        assert units.parse_duration(units.format_duration(number / 1000)) == number / 1000
