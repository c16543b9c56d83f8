"""A JSON Schema of the job file, for editors. The schema is lenient: only `launcher check` finds every mistake."""

import ast
import inspect
from itertools import pairwise
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BeforeValidator

from launcher.spec.job import GeneralOptions, Job
from launcher.spec.options.fields import Section
from launcher.spec.parse.keys import SECTIONS

Schema = dict[str, Any]
TEXT: Schema = {"type": ["string", "number", "boolean"]}
# Any option may be `null`, or text with a `${...}` variable.
NULL_OR_VARIABLE: list[Schema] = [{"type": "null"}, {"type": "string", "pattern": r"\$\{"}]
# An editor's YAML parser may read `1e-4` or `yes` as text, so those spellings are accepted as strings too.
SCALARS: dict[type, list[Schema]] = {
    int: [{"type": "integer"}],
    float: [{"type": "number"}, {"type": "string", "pattern": r"^[-+]?[\d.]+[eE][-+]?\d+$"}],
    bool: [{"type": "boolean"}, {"enum": ["yes", "no", "on", "off"]}],
}


def option_help(model: type[Section]) -> dict[str, str]:
    """Return the help of each option of `model`, on one line. The help is the docstring under the option."""
    # pydantic can collect these docstrings, but only by parsing the source at every start of the command line.
    [definition] = ast.parse(inspect.getsource(GeneralOptions if model is Job else model)).body
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(text.value).split())
        for field, text in pairwise(ast.iter_child_nodes(definition))
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def job_schema() -> Schema:
    schema = _section_schema(Job)
    schema["properties"]["extends"] = {"type": "string", "description": "A job file that this file builds on."}
    schema["properties"]["command"]["anyOf"].append({"type": "string"})
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "A launcher job or site", **schema}


def _section_schema(model: type[Section]) -> Schema:
    """Return the schema of a mapping with the options of `model`, and with its sections if `model` is `Job`."""
    help_texts = option_help(model)
    options = {}
    for name, field in model.model_fields.items():
        if model is Job and name in SECTIONS:
            options[name] = _section_schema(SECTIONS[name])
        else:
            forms = _accepted_forms(field.annotation, field.metadata)
            options[name] = {"description": help_texts[name], "anyOf": forms + NULL_OR_VARIABLE}
    return {"type": ["object", "null"], "properties": options, "additionalProperties": False}


def _accepted_forms(annotation: Any, metadata: list[Any]) -> list[Schema]:
    """Return a schema for each way of writing a value of the type `annotation`, given its `Annotated` metadata."""
    origin, args = get_origin(annotation), get_args(annotation)
    # An option with its own parser takes text, such as `15m`, whatever its type is.
    has_parser = any(isinstance(item, BeforeValidator) for item in metadata)
    if origin is Annotated:
        return _accepted_forms(args[0], [*metadata, *args[1:]])
    if origin in (Union, UnionType):
        return [form for member in args if member is not NoneType for form in _accepted_forms(member, metadata)]
    if origin is Literal:
        return [{"enum": list(args)}]
    if origin is list:
        array = {"type": "array", "items": {"anyOf": _accepted_forms(args[0], []) + NULL_OR_VARIABLE}}
        return [array, TEXT] if has_parser else [array]
    if origin is dict:
        return [{"type": "object"}]
    return SCALARS[annotation] if annotation in SCALARS and not has_parser else [TEXT]
