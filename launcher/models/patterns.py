"""Choosing parameters and layers by name."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from launcher.errors import RequestError, suggest

NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


def match_parameters(model: nn.Module, pattern: str, key: str) -> list[str]:
    """Return the names of the parameters that `pattern` matches.

    A pattern is `norms`, `biases`, or a glob for the name of a parameter or a layer. A glob that matches nothing is an
    error, whose message names the job key `key`.
    """

    def matches(name: str) -> bool:
        layer, _, attribute = name.rpartition(".")
        if pattern.lower() == "norms":
            module = model.get_submodule(layer)
            return isinstance(module, NORMS) or "Norm" in type(module).__name__
        if pattern.lower() == "biases":
            return attribute == "bias" or attribute.endswith("_bias")
        return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")

    names = [name for name, _ in model.named_parameters()]
    if not (matched := list(filter(matches, names))) and pattern.lower() not in ("norms", "biases"):
        top_level = dict.fromkeys(name.partition(".")[0] for name in names)
        hint = suggest(pattern, top_level) or f"Parameters have names like {names[0]}."
        raise RequestError(f"{key}: {pattern} matches no parameter. {hint}")
    return matched


def match_any_parameters(model: nn.Module, patterns: Iterable[str], key: str) -> set[str]:
    """Return the names of the parameters that any of `patterns` matches. `key` is the job key that errors name."""
    return {name for pattern in patterns for name in match_parameters(model, pattern, key)}


def find_head(model: nn.Module, outputs: int, key: str) -> str:
    """Return the name of the last linear or convolution layer with `outputs` outputs. Errors name the job key `key`."""
    for name, module in reversed(list(model.named_modules())):
        if isinstance(module, nn.Linear | nn.modules.conv._ConvNd) and len(module.weight) == outputs:
            return name
    raise RequestError(f"{key}: the model has no linear or convolution layer with {outputs} outputs. Remove this key.")


def find_heads_outside(backbone: str, model: nn.Module, outputs: int) -> list[str]:
    """Return the names of the 2D convolutions with a bias and `outputs` channels, outside the submodule `backbone`."""
    layers = ((name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d))
    candidates = (name for name, layer in layers if layer.out_channels == outputs and layer.bias is not None)
    return [name for name in candidates if not name.startswith(f"{backbone}.")]
