"""Expanding the `--sweep KEY=[a,b]` arguments into one set of overrides for each run."""

import itertools
import math
from collections.abc import Iterable
from pathlib import Path
from typing import cast

import yaml

from launcher.errors import RequestError
from launcher.spec.parse import document

MAX_RUNS = 10_000  # Slurm's default limit on the jobs of a whole cluster


def sweep_combinations(axes: Iterable[str]) -> list[dict[str, str]]:
    """Return every combination of the values in `axes`, each of which is `KEY=[a,b]`. The last key changes fastest.

    A combination maps each key to the text of its value, exactly as it was typed.
    """
    values: dict[str, list[str]] = {}
    for axis in axes:
        key, _, text = axis.partition("=")
        key = key.strip()
        origin = document.Origin(f"--sweep {axis[:200]}", Path.cwd())
        if not (isinstance(parsed := document.read_value(text, origin, []), list) and parsed and key):
            raise RequestError(f"{origin}: a sweep is KEY=[a,b], like --sweep 'optimizer.lr=[0.1,0.01]'.")
        if key.lower() in map(str.lower, values):
            raise RequestError(f"{origin}: {key} is swept twice. Put its values in one list.")
        items = cast(yaml.SequenceNode, yaml.compose(text, yaml.SafeLoader)).value
        values[key] = [text[item.start_mark.index : item.end_mark.index] for item in items]
    if (count := math.prod(map(len, values.values()))) > MAX_RUNS:
        raise RequestError(f"This sweep has {count} runs, and the limit is {MAX_RUNS}. Submit it in parts.")
    return [dict(zip(values, point, strict=True)) for point in itertools.product(*values.values())]
