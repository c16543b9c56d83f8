"""Loading initial weights into a model, and explaining any that do not fit."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from launcher.errors import RequestError, suggest
from launcher.models.patterns import find_head
from launcher.spec.options.training import Model

WRAPPER_PREFIXES = ("module.", "_orig_mod.")  # what DDP and torch.compile put before each weight's name
MAX_LISTED_NAMES = 4


def load_weights(
    model: nn.Module,
    weights: Mapping[str, Any],
    options: Model,
    outputs: int,
    notice: Callable[[str], None],
    heads: Callable[[nn.Module], list[str]] | None = None,
) -> int | None:
    """Load `weights` into the model. Every tensor must fit, unless `options.partial` is set.

    A head that was trained for a different number of outputs than `outputs` is skipped, and that number is returned.
    Otherwise the result is None. `heads` returns the names of the layers that `options.new_head` skips, by default
    the last layer with `outputs` outputs. `notice` shows a message to the user.
    """
    state = model.state_dict()
    weights = _strip_prefixes(weights, state, options.strip_prefix)
    shapes = {name: value.shape for name, value in state.items() if torch.is_tensor(value)}
    wrong_shape = [name for name, shape in shapes.items() if getattr(weights.get(name), "shape", shape) != shape]
    resized_head = [name for name in wrong_shape if shapes[name] == (outputs, *weights[name].shape[1:])]
    heads = heads or (lambda model: [find_head(model, outputs, "model.new_head")])
    new_layers = heads(model) if options.new_head else []
    head = {*resized_head, *(name for name in state if name.rpartition(".")[0] in new_layers)}
    required = [name for name in state if name not in head and not name.endswith("num_batches_tracked")]
    problems = {
        "missing": [name for name in required if name not in weights],
        "unexpected": [name for name in weights if name not in state],
        "of another shape": [name for name in wrong_shape if name not in head],
    }
    usable = {name: value for name, value in weights.items() if name in state and name not in (*head, *wrong_shape)}
    report = "; ".join(f"{len(names)} {kind} ({_abbreviate(names)})" for kind, names in problems.items() if names)
    if report and not (options.partial and usable):
        remedy = _prefix_hint(weights, state) or "Check model.name, or load those that fit with model.partial=true."
        raise RequestError(f"model.weights: the tensors of {options.weights} do not fit: {report}. {remedy}")
    if report:
        print(*(f"{kind}: {name}" for kind, names in problems.items() for name in names), sep="\n")
        notice(f"{len(usable)} of the model's {len(state)} tensors are loaded: {report}. Rank 0's log lists them all.")
    # The model's own state dict is reused because some layers need the version metadata that it carries.
    state.update(usable)
    model.load_state_dict(state)
    return len(weights[resized_head[0]]) if resized_head else None


def _abbreviate(names: list[str]) -> str:
    return ", ".join(names[:MAX_LISTED_NAMES]) + (", ..." if len(names) > MAX_LISTED_NAMES else "")


def _strip_prefixes(weights: Mapping[str, Any], state: Mapping[str, Any], prefix: str | None) -> Mapping[str, Any]:
    """Return `weights` renamed to match the model's state dict `state`.

    The prefixes of DDP and torch.compile are removed. With a `prefix`, only the weights under it are kept, without it.
    """

    def strip_wrappers(tensors: Mapping[str, Any]) -> Mapping[str, Any]:
        while tensors and state.keys().isdisjoint(tensors) and all(n.startswith(WRAPPER_PREFIXES) for n in tensors):
            tensors = {name.partition(".")[2]: value for name, value in tensors.items()}
        return tensors

    if not prefix:
        return strip_wrappers(weights)
    start = prefix if prefix.endswith((".", "_")) else f"{prefix}."
    for tensors in (weights, strip_wrappers(weights)):
        if selected := {name.removeprefix(start): value for name, value in tensors.items() if name.startswith(start)}:
            # torch's AveragedModel stores the counter n_averaged beside the weights.
            return strip_wrappers({name: value for name, value in selected.items() if name != "n_averaged"})
    top_level = dict.fromkeys(name.partition(".")[0] for name in strip_wrappers(weights))
    raise RequestError(f"model.strip_prefix: no tensor's name starts with {prefix}. {suggest(prefix, top_level)}")


def _prefix_hint(weights: Mapping[str, Any], state: Mapping[str, Any]) -> str | None:
    """Suggest a `model.strip_prefix` if `weights` has the first tensor of the model's `state` only under a prefix."""
    first = next(iter(state))
    prefixes = (name.removesuffix(first) for name in weights if first not in weights and name.endswith(f".{first}"))
    return next((f"Try model.strip_prefix={prefix}" for prefix in prefixes), None)
