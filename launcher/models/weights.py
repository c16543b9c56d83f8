"""Putting initial weights into a model."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from launcher.errors import RequestError, suggest
from launcher.models.patterns import head_of
from launcher.spec.options.training import Model

WRAPPERS = ("module.", "_orig_mod.")  # of DDP and torch.compile
NAMED = 4


def load_weights(
    model: nn.Module,
    weights: Mapping[str, Any],
    options: Model,
    outputs: int,
    notice: Callable[[str], None],
    heads: Callable[[nn.Module], list[str]] | None = None,
) -> int | None:
    """Every tensor must fit, but for a head with another number of `outputs`. Returns that number.

    `heads` names the layers that `new_head` leaves out. By default that is the last one with so many outputs.
    """
    own = model.state_dict()
    weights = _renamed(weights, own, options.strip_prefix)
    reshaped = [
        name
        for name, v in own.items()
        if torch.is_tensor(v) and getattr(weights.get(name), "shape", v.shape) != v.shape
    ]
    resized = [name for name in reshaped if own[name].shape == (outputs, *weights[name].shape[1:])]
    heads = heads or (lambda model: [head_of(model, outputs, "model.new_head")])
    layers = heads(model) if options.new_head else []
    head = {*resized, *(name for name in own if name.rpartition(".")[0] in layers)}
    partition_problems = {
        "missing": [n for n in own if n not in weights and n not in head and not n.endswith("num_batches_tracked")],
        "unexpected": [name for name in weights if name not in own],
        "of another shape": [name for name in reshaped if name not in head],
    }
    fitting = {name: value for name, value in weights.items() if name in own and name not in (*head, *reshaped)}
    report = "; ".join(f"{len(names)} {kind} ({_some(names)})" for kind, names in partition_problems.items() if names)
    if report and not (options.partial and fitting):
        remedy = _prefix_hint(weights, own) or "Check model.name, or load those that fit with model.partial=true."
        raise RequestError(f"model.weights: the tensors of {options.weights} do not fit: {report}. {remedy}")
    if report:
        print(*(f"{kind}: {name}" for kind, names in partition_problems.items() for name in names), sep="\n")
        notice(f"{len(fitting)} of the model's {len(own)} tensors are loaded: {report}. Rank 0's log lists them all.")
    own.update(fitting)  # some layers need the versions that it carries
    model.load_state_dict(own)
    return len(weights[resized[0]]) if resized else None


def _some(names: list[str]) -> str:
    return ", ".join(names[:NAMED]) + (", ..." if names[NAMED:] else "")


def _renamed(weights: Mapping[str, Any], own: Mapping[str, Any], prefix: str | None) -> Mapping[str, Any]:
    def unwrapped(named: Mapping[str, Any]) -> Mapping[str, Any]:
        while named and not own.keys() & named.keys() and all(name.startswith(WRAPPERS) for name in named):
            named = {name.partition(".")[2]: value for name, value in named.items()}
        return named

    if not prefix:
        return unwrapped(weights)
    for named in (weights, unwrapped(weights)):
        start = prefix if prefix.endswith((".", "_")) else f"{prefix}."
        if chosen := {name.removeprefix(start): value for name, value in named.items() if name.startswith(start)}:
            return unwrapped({name: value for name, value in chosen.items() if name != "n_averaged"})  # torch's EMA
    tops = dict.fromkeys(name.partition(".")[0] for name in unwrapped(weights))
    raise RequestError(f"model.strip_prefix: no tensor's name starts with {prefix}. {suggest(prefix, tops)}")


def _prefix_hint(weights: Mapping[str, Any], own: Mapping[str, Any]) -> str | None:
    first = next(iter(own))
    prefixes = (name.removesuffix(first) for name in weights if first not in weights and name.endswith(f".{first}"))
    return next((f"Try model.strip_prefix={prefix}" for prefix in prefixes), None)
