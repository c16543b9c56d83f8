"""Choosing parameters and layers by name."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from launcher.errors import RequestError, suggest

NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


def matching(model: nn.Module, pattern: str, key: str) -> list[str]:
    """The names of the parameters. `key` is the option to blame if there are none."""

    def matches(name: str) -> bool:
        layer, _, own = name.rpartition(".")
        if pattern.lower() == "norms":
            module = model.get_submodule(layer)
            return isinstance(module, NORMS) or "Norm" in type(module).__name__
        if pattern.lower() == "biases":
            return own == "bias" or own.endswith("_bias")
        return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")

    names = [name for name, _ in model.named_parameters()]
    if not (found := list(filter(matches, names))) and pattern.lower() not in ("norms", "biases"):
        tops = dict.fromkeys(name.partition(".")[0] for name in names)
        raise RequestError(f"{key}: {pattern} matches no parameter. {suggest(pattern, tops) or f'One is {names[0]}.'}")
    return found


def matching_any(model: nn.Module, patterns: Iterable[str], key: str) -> set[str]:
    return {name for pattern in patterns for name in matching(model, pattern, key)}


def head_of(model: nn.Module, outputs: int, key: str) -> str:
    """The name of the last layer with so many outputs."""
    for name, module in reversed(list(model.named_modules())):
        if isinstance(module, nn.Linear | nn.modules.conv._ConvNd) and len(module.weight) == outputs:
            return name
    raise RequestError(f"{key}: the model has no linear layer or convolution with {outputs} outputs. Remove it.")


def heads_beyond(body: str, model: nn.Module, outputs: int) -> list[str]:
    """The convolutions with a bias and so many outputs, but for those in the part that is named `body`."""
    layers = ((name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d))
    fitting = (name for name, layer in layers if layer.out_channels == outputs and layer.bias is not None)
    return [name for name in fitting if not name.startswith(f"{body}.")]
