"""Prints docs/job-reference.md from the job's models. `make docs` runs it."""

import json
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from launcher.spec.job import Job
from launcher.spec.options.fields import Section
from launcher.spec.parse.keys import SECTIONS
from launcher.spec.schema import meanings

HEADER = """\
# Job reference

Every key of a job file. [The job file](job-file.md) has the rules for `extends`, overrides, variables and paths.
This page is made from `launcher/spec` by `make docs`.
"""


def shown(value: Any) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(value)}`" if value not in (None, {}, []) else ""


def table(model: type[Section]) -> Iterator[str]:
    yield "| key | default | meaning |\n|---|---|---|"
    defaults, described = model.model_construct().model_dump(), meanings(model)
    for name, field in model.model_fields.items():
        if model is not Job or name not in SECTIONS:
            choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
            listed = f"{', '.join(map(shown, choices))}. " if len(choices) > 1 else ""
            yield f"| `{name}` | {shown(defaults.get(name))} | {listed}{described[name]} |"


if __name__ == "__main__":
    print(HEADER, *table(Job), sep="\n")
    for section, model in SECTIONS.items():
        print(f"\n## {section}\n", *table(model), sep="\n")
