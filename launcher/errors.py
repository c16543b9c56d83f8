"""The errors that users are meant to read."""

import difflib
from collections.abc import Iterable


class RequestError(Exception):
    """The request was wrong. Each line of the message says where, what, and what to do."""


class UnrecoverableError(Exception):
    """The run cannot go on, and a restart would not change that. The message says what would."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence naming the choice that `word` resembles, or the choices themselves if they are few."""
    names = list(choices)
    if close := difflib.get_close_matches(word.lower(), names, n=1):
        return f"Did you mean {close[0]}?"
    return f"Choose from: {', '.join(names)}." if 0 < len(names) <= 25 else ""
