"""Reading and writing durations, Slurm's time limits and amounts of memory, as people type them."""

import math
import re
from itertools import pairwise

UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
UNIT_MEGABYTES = {"k": 1 / 1024, "m": 1, "g": 1024, "t": 1024**2}
NUMBER = r"\d{1,9}(?:\.\d+)?"
NUMBER_WITH_UNIT = rf"({NUMBER})\s*(days?|d|hours?|hrs?|h|minutes?|mins?|m|seconds?|secs?|s)\s*"
# Slurm's time limits, D-H[:M[:S]] and H:M:S. The groups of both patterns are days, hours, minutes and seconds.
DAYS_FORMAT = re.compile(r"(\d+)-(\d+)(?::(\d+))?(?::(\d+))?")
HOURS_FORMAT = re.compile(r"()(\d+):(\d+):(\d+)")


def parse_duration(text: str) -> float:
    """Return the seconds in a duration such as `90s`, `15m` or `1h30m`."""
    lowered = text.strip().lower()
    if not re.fullmatch(f"(?:{NUMBER_WITH_UNIT})+", lowered):
        raise ValueError(f"is {text!r}, but needs a number and a unit, such as 90s, 15m, 4h or 1d.")
    seconds = sum(float(number) * UNIT_SECONDS[unit[0]] for number, unit in re.findall(NUMBER_WITH_UNIT, lowered))
    if seconds < 0.001:
        raise ValueError("must be longer than zero. Write null for none.")
    return seconds


def format_duration(seconds: float) -> str:
    """Return `seconds` in the largest unit that divides it, such as `15m`, for `parse_duration` to read back."""
    unit = next((unit for unit, size in UNIT_SECONDS.items() if seconds % size == 0), "s")
    return f"{seconds / UNIT_SECONDS[unit]:.3f}".rstrip("0").rstrip(".") + unit


def format_roughly(seconds: float) -> str:
    """Return a duration in its two largest units, such as `3h05m`."""
    for (unit, size), (next_unit, next_size) in pairwise(UNIT_SECONDS.items()):
        if seconds >= size:
            return f"{seconds // size:.0f}{unit}{seconds % size // next_size:02.0f}{next_unit}"
    return f"{max(0, seconds):.0f}s"


def parse_time_limit(text: str) -> int:
    """Return the minutes in a time limit, rounded up as Slurm does, or 0 for no limit.

    `text` is in one of Slurm's formats, such as `2-12` or `12:00:00`, or is a duration such as `4h`.
    """
    text = text.strip()
    if text.lower() in ("0", "unlimited", "infinite"):
        return 0
    if match := re.fullmatch(r"(\d+):(\d+)", text):
        first, second = map(int, match.groups())
        raise ValueError(
            f"is {text}, which Slurm reads as {first} minutes and most people as {first} hours. "
            f"Write {first}:{second:02}:00 for hours, or 00:{first:02}:{second:02} for minutes."
        )
    if text.isdecimal():
        text = f"{text}m"
    elif match := DAYS_FORMAT.fullmatch(text) or HOURS_FORMAT.fullmatch(text):
        text = "".join(f"{number or 0}{unit}" for number, unit in zip(match.groups(), UNIT_SECONDS, strict=True))
    elif not re.fullmatch(f"(?:{NUMBER_WITH_UNIT})+", text.lower()):
        raise ValueError(f"is {text!r}, which is not a time limit. Write it like 12:00:00, 2-12, 90m or 4h.")
    return math.ceil(round(parse_duration(text) / 60, 6))


def format_time_limit(minutes: int) -> str:
    return format_duration(minutes * 60) if minutes else "unlimited"


def parse_memory(text: str) -> int:
    """Return the megabytes in an amount such as `480G`. To Slurm, 0 means all of a node's memory.

    G, GB and GiB all mean 1024 M, as they do to Slurm.
    """
    if text.strip() == "0":
        return 0
    if not (match := re.fullmatch(rf"({NUMBER})\s*([kmgt])(?:i?b|i)?", text.strip().lower())):
        raise ValueError(f"is {text!r}, but needs a number and a unit, such as 480G or 500M.")
    return math.ceil(float(match[1]) * UNIT_MEGABYTES[match[2]])


def format_memory(megabytes: int) -> str:
    return f"{megabytes // 1024}G" if megabytes % 1024 == 0 else f"{megabytes}M"
