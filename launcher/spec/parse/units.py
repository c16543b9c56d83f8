"""Durations, Slurm's time limits and amounts of memory, as people type them."""

import math
import re
from itertools import pairwise

SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
MEGABYTES = {"k": 1 / 1024, "m": 1, "g": 1024, "t": 1024**2}
NUMBER = r"\d{1,9}(?:\.\d+)?"
TERM = rf"({NUMBER})\s*(days?|d|hours?|hrs?|h|minutes?|mins?|m|seconds?|secs?|s)\s*"


def parse_duration(text: str) -> float:
    """Seconds, from `90s`, `15m` or `1h30m`."""
    spelled = text.strip().lower()
    if not re.fullmatch(f"(?:{TERM})+", spelled):
        raise ValueError(f"is {text!r}, but needs a number and a unit, such as 90s, 15m, 4h or 1d.")
    seconds = sum(float(number) * SECONDS[unit[0]] for number, unit in re.findall(TERM, spelled))
    if seconds < 0.001:
        raise ValueError("must be longer than zero. Write null for none.")
    return seconds


def format_duration(seconds: float) -> str:
    unit = next((unit for unit, size in SECONDS.items() if seconds % size == 0), "s")
    return f"{seconds / SECONDS[unit]:.3f}".rstrip("0").rstrip(".") + unit


def format_roughly(seconds: float) -> str:
    """In its two largest units, like 3h05m."""
    for (unit, size), (below, step) in pairwise(SECONDS.items()):
        if seconds >= size:
            return f"{seconds // size:.0f}{unit}{seconds % size // step:02.0f}{below}"
    return f"{max(0, seconds):.0f}s"


def parse_time_limit(text: str) -> int:
    """Whole minutes, rounded up as Slurm does, from one of Slurm's spellings or a duration."""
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
    elif match := re.fullmatch(r"(\d+)-(\d+)(?::(\d+))?(?::(\d+))?", text) or re.fullmatch(
        r"()(\d+):(\d+):(\d+)", text
    ):
        text = "".join(f"{number or 0}{unit}" for number, unit in zip(match.groups(), SECONDS, strict=True))
    elif not re.fullmatch(f"(?:{TERM})+", text.lower()):
        raise ValueError(f"is {text!r}, which is not a time limit. Write it like 12:00:00, 2-12, 90m or 4h.")
    return math.ceil(round(parse_duration(text) / 60, 6))


def format_time_limit(minutes: int) -> str:
    return format_duration(minutes * 60) if minutes else "unlimited"


def parse_memory(text: str) -> int:
    """Megabytes. G, GB and GiB all mean 1024 M, as they do to Slurm; 0 asks for all of a node's memory."""
    if text.strip() == "0":
        return 0
    if not (match := re.fullmatch(rf"({NUMBER})\s*([kmgt])(?:i?b|i)?", text.strip().lower())):
        raise ValueError(f"is {text!r}, but needs a number and a unit, such as 480G or 500M.")
    return math.ceil(float(match[1]) * MEGABYTES[match[2]])


def format_memory(megabytes: int) -> str:
    return f"{megabytes // 1024}G" if megabytes % 1024 == 0 else f"{megabytes}M"
