"""A job as the text of a job file that loads as the same job."""

import re
from typing import Any

import yaml

from launcher.spec.job import TRAINER_KEYS, Job
from launcher.spec.parse.variables import escape
from launcher.spec.tasks import TASK_SECTIONS


class _Dumper(yaml.SafeDumper):
    """Quotes text like `1e-4`, which PyYAML would leave bare and we would read back as a number."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]+([eE][-+]?\d+)?$"), "+-.0123456789")
_Dumper.add_implicit_resolver("tag:yaml.org,2002:bool", re.compile(r"(?i)(true|false)$"), "tTfF")


def dump_job(job: Job, defaults: bool = True) -> str:
    """Without `defaults`, only the options that were given: all that an older release's snapshot can know."""
    unused = set(TRAINER_KEYS) if job.command else set(TASK_SECTIONS) - {job.task}
    unused |= set() if job.compress.method else {"compress"}
    options = job.model_dump(exclude=unused, exclude_unset=not defaults)
    escaped = {key: value if key == "setup" else _escaped(value) for key, value in options.items()}
    return yaml.dump(escaped, Dumper=_Dumper, sort_keys=False, width=1000, allow_unicode=True)


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return escape(value) if isinstance(value, str) else value
