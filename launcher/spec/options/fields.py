"""The kinds of value that an option can take, and how each is read from text."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, model_validator

from launcher.spec.parse import units
from launcher.spec.parse.document import Text


class Section(BaseModel):
    """A mapping of options. The docstring under each option is its line in the reference page."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _null_clears(cls, given: Any) -> Any:
        """`null` means none where an option can be none, and its default elsewhere."""
        if not isinstance(given, dict):
            return given
        optional = {name for name, field in cls.model_fields.items() if type(None) in get_args(field.annotation)}
        return {name: value for name, value in given.items() if value is not None or name in optional}


def from_text(parse: Callable[[str], Any], unit: str | None = None) -> BeforeValidator:
    """Return a validator that reads a value with `parse`. With `unit`, it also takes a Python number in that unit."""

    def read(value: Any) -> Any:
        if unit is not None and isinstance(value, int | float):
            value = f"{value}{unit}"
        if not isinstance(value, str):
            raise ValueError("must be a single value, not a list or a mapping.")
        return parse(value)

    return BeforeValidator(read)


def absolute(text: str) -> str:
    """A path, taken from the folder of the file that gave it. Links are kept: a venv's python is one."""
    if not text.strip():
        raise ValueError("is empty, but must be a path. Is a variable set to nothing?")
    folder = text.origin.folder if isinstance(text, Text) else Path.cwd()
    path = folder / os.path.expanduser(text)  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    return os.path.realpath(path) if ".." in path.parts else str(path)


def word_or_path(word: str) -> BeforeValidator:
    return from_text(lambda text: word if text.lower() == word else absolute(text))


def _one_line(text: str) -> str:
    if not text.strip() or re.search(r"[\x00-\x1f]", text):
        raise ValueError("must be one line of text, and not empty.")
    return text


def _by_look(value: Any) -> Any:
    """Type a value that has no field by YAML 1.2's rules: `1e-4` is a number; `no`, `010` and `12:00` are text."""
    if isinstance(value, dict):
        return {str(key): _by_look(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_by_look(item) for item in value]
    if not isinstance(value, Text):
        return value
    if not value.quoted and value.lower() in ("true", "false"):
        return value.lower() == "true"
    if not value.quoted and re.fullmatch(r"[-+]?((0|[1-9]\d{0,30})(\.\d*)?|\.\d+)([eE][-+]?\d\d?)?", value):
        return int(value) if value.lstrip("+-").isdecimal() else float(value)
    return str(value)


def _without_nulls(value: Any) -> Any:
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value


def _auto_or(parse: Callable[[str], Any], expected: str, word: str = "auto") -> BeforeValidator:
    def read(text: Any) -> Any:
        try:
            return word if str(text).lower() == word else parse(str(text).lower())
        except (KeyError, ValueError):
            raise ValueError(f"is {text!r}, but must be {word} or {expected}.") from None

    return BeforeValidator(read)


def _whole(text: str) -> int:
    if not text.isdecimal():
        raise ValueError(text)
    return int(text)


def _rising(pair: list[float]) -> list[float]:
    if pair[0] > pair[1]:
        raise ValueError("ends before it starts. Give the smaller number first.")
    return pair


Conflict = tuple[str, str]  # the dotted key of an option, and the rest of a sentence that says what is wrong with it

SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

AnyCase = from_text(str.lower)
OneOrMany = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
NullsCleared = BeforeValidator(_without_nulls)
AutoOrCount = _auto_or(_whole, "a whole number")
AllOrCount = _auto_or(_whole, "a whole number", "all")
Compiling = _auto_or({**SWITCHES, "cuda-graphs": "cuda-graphs"}.__getitem__, "true, false or cuda-graphs")

Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Rate = Annotated[float, Field(ge=0)]
Chance = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
Line = Annotated[str, AfterValidator(_one_line)]
Location = Annotated[str, from_text(absolute)]
Arguments = Annotated[dict[str, Any], BeforeValidator(_by_look), NullsCleared]
Seconds = Annotated[float, from_text(units.parse_duration, "s"), PlainSerializer(units.format_duration)]
Minutes = Annotated[int, from_text(units.parse_time_limit, ""), PlainSerializer(units.format_time_limit)]
Megabytes = Annotated[int, from_text(units.parse_memory, "M"), PlainSerializer(units.format_memory)]
Patterns = Annotated[list[Line], OneOrMany]
Pair = Annotated[list[Positive], Field(min_length=2, max_length=2)]
Span = Annotated[Pair, AfterValidator(_rising)]
