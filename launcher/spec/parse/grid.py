"""`--sweep KEY=[a,b]`."""

import itertools
import math
from collections.abc import Iterable
from pathlib import Path
from typing import cast

import yaml

from launcher.errors import RequestError
from launcher.spec.parse import document

MAX_RUNS = 1000  # Slurm's default limit for one array


def grid(axes: Iterable[str]) -> list[dict[str, str]]:
    """Every combination, with the values as they were typed. The last key changes fastest."""
    values: dict[str, list[str]] = {}
    for axis in axes:
        key, _, typed = axis.partition("=")
        origin, key = document.Origin(f"--sweep {axis[:200]}", Path.cwd()), key.strip()
        if not (isinstance(read := document.read_value(typed, origin, []), list) and read and key):
            raise RequestError(f"{origin}: a sweep is KEY=[a,b], like --sweep 'optimizer.lr=[0.1,0.01]'.")
        if key.lower() in map(str.lower, values):
            raise RequestError(f"{origin}: {key} is swept twice. Put its values in one list.")
        items = cast(yaml.SequenceNode, yaml.compose(typed, yaml.SafeLoader)).value
        values[key] = [typed[item.start_mark.index : item.end_mark.index] for item in items]
    if (count := math.prod(map(len, values.values()))) > MAX_RUNS:
        raise RequestError(f"This sweep has {count} runs, and the limit is {MAX_RUNS}. Submit it in parts.")
    return [dict(zip(values, point, strict=True)) for point in itertools.product(*values.values())]
