"""A JSON Schema of the job file, for editors. It errs towards accepting: only `check` knows a job for certain."""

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
ANYWHERE: list[Schema] = [{"type": "null"}, {"type": "string", "pattern": r"\$\{"}]
# An editor's YAML may read 1e-4 or yes as text.
SCALARS: dict[type, list[Schema]] = {
    int: [{"type": "integer"}],
    float: [{"type": "number"}, {"type": "string", "pattern": r"^[-+]?[\d.]+[eE][-+]?\d+$"}],
    bool: [{"type": "boolean"}, {"enum": ["yes", "no", "on", "off"]}],
}


def meanings(model: type[Section]) -> dict[str, str]:
    """The docstring under each option."""
    # pydantic can collect these, but only by parsing the source at every start of the command line.
    [definition] = ast.parse(inspect.getsource(GeneralOptions if model is Job else model)).body
    return {
        ast.unparse(field.target): ast.literal_eval(text.value)
        for field, text in pairwise(ast.iter_child_nodes(definition))
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def job_schema() -> Schema:
    schema = _mapping(Job)
    schema["properties"]["extends"] = {"type": "string", "description": "A job file whose settings this one changes."}
    schema["properties"]["command"]["anyOf"].append({"type": "string"})
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "A launcher job or site", **schema}


def _mapping(model: type[Section]) -> Schema:
    described, options = meanings(model), {}
    for name, field in model.model_fields.items():
        if model is Job and name in SECTIONS:
            options[name] = _mapping(SECTIONS[name])
        else:
            options[name] = {
                "description": described[name],
                "anyOf": _forms(field.annotation, field.metadata) + ANYWHERE,
            }
    return {"type": ["object", "null"], "properties": options, "additionalProperties": False}


def _forms(kind: Any, notes: list[Any]) -> list[Schema]:
    origin, inner = get_origin(kind), get_args(kind)
    is_parsed = any(isinstance(note, BeforeValidator) for note in notes)  # from text of its own, such as 15m
    if origin is Annotated:
        return _forms(inner[0], [*notes, *inner[1:]])
    if origin in (Union, UnionType):
        return [form for one in inner if one is not NoneType for form in _forms(one, notes)]
    if origin is Literal:
        return [{"enum": list(inner)}]
    if origin is list:
        return [{"type": "array", "items": {"anyOf": _forms(inner[0], []) + ANYWHERE}}, *[TEXT] * is_parsed]
    if origin is dict:
        return [{"type": "object"}]
    return SCALARS[kind] if kind in SCALARS and not is_parsed else [TEXT]
