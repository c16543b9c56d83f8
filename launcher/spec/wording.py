"""pydantic's findings, as sentences that say what to write instead."""

import re
from typing import TYPE_CHECKING

from launcher.errors import suggest

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

EXPECTED = {
    "int": "a whole number",
    "float": "a number, like 0.1 or 1e-4",
    "finite": "a finite number",
    "bool": "true or false",
    "string": "a single piece of text; quote it if it holds a colon or brackets",
    "list": "a list, like [a, b]",
    "dict": "a mapping, like {key: value}",
    "model": "a mapping, like {key: value}",
}
BOUNDS = {"ge": "at least", "gt": "more than", "le": "at most", "lt": "less than"}
SHAPES = {dict: "a mapping", list: "a list", type(None): "empty"}


def sentence(error: "ErrorDetails") -> str:
    kind, context, given = error["type"], error.get("ctx", {}), error["input"]
    shown = SHAPES.get(type(given)) or repr(str(given))
    if kind == "value_error":
        return str(context["error"])
    if kind == "literal_error":
        return f"cannot be {shown}. " + suggest(str(given), re.findall(r"'([^']*)'", context["expected"]))
    if kind in ("too_short", "too_long"):
        return f"has {len(given)} values, but needs {context.get('min_length') or context['max_length']}."
    if bounds := [f"{words} {context[name]}" for name, words in BOUNDS.items() if name in context]:
        return f"is {given}, but must be {bounds[0]}."
    if expected := EXPECTED.get(kind.partition("_")[0]):
        return f"is {shown}, but must be {expected}."
    return f"is {shown}: {error['msg']}."
