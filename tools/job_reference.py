"""Print docs/job-reference.md, made from the help of the job's options. `make docs` runs this script."""

import json
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from launcher.spec.job import Job
from launcher.spec.options.fields import Section
from launcher.spec.parse.keys import SECTIONS
from launcher.spec.schema import option_help

HEADER = """\
# Job reference

Look up here any key of a job file, and its default. A key under a heading belongs to that section. For example, you set
`epochs` of the section `train` in a job file as below, or on the command line as `train.epochs=30`:

```yaml
train: {epochs: 30}
```

[The job file](job-file.md) has the rules for `extends`, overrides, variables and paths. The [glossary](glossary.md)
explains words such as run and rank. `make docs` generates this page from `launcher/spec`.
"""


def format_value(value: Any) -> str:
    """Return a value as Markdown code, or "" for None and for an empty list or mapping."""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`" if value not in (None, {}, []) else ""


def table_lines(model: type[Section]) -> Iterator[str]:
    """Yield the lines of a Markdown table with the key, default and help of each option of `model`."""
    yield "| key | default | meaning |\n|---|---|---|"
    defaults = model.model_construct().model_dump()
    help_texts = option_help(model)
    for name, field in model.model_fields.items():
        if model is not Job or name not in SECTIONS:
            choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
            listed = f" Choices: {', '.join(map(format_value, choices))}." if len(choices) > 1 else ""
            yield f"| `{name}` | {format_value(defaults.get(name))} | {help_texts[name]}{listed} |"


if __name__ == "__main__":
    print(HEADER, *table_lines(Job), sep="\n")
    for section, model in SECTIONS.items():
        print(f"\n## {section}\n", *table_lines(model), sep="\n")
