"""A model from its name: torchvision's, `timm/NAME`, or `package.module:factory`."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from launcher.errors import RequestError, suggest

TIMM = "timm/"


def build_classifier(name: str, num_classes: int, args: dict[str, Any]) -> nn.Module:
    try:
        model = _factory(name)(**{"num_classes": num_classes} | args)
    except TypeError as error:
        if "argument" not in str(error):
            raise
        raise RequestError(f"model.args: {name} is called with num_classes and {args}, but {error}.") from None
    if not isinstance(model, nn.Module):
        raise RequestError(f"model.name: {name} returned {type(model).__name__}, but must return a torch.nn.Module.")
    return model


def pretrained_classifier(name: str, args: dict[str, Any]) -> dict[str, torch.Tensor]:
    """The published weights, with their own head."""
    if _is_users(name):
        raise RequestError(f"model.weights: {name} is your own, and has no published weights. Give a file or a run.")
    published: dict[str, Any] = {"pretrained": True} | args if name.startswith(TIMM) else {"weights": "DEFAULT"}
    try:
        return _factory(name)(**published).state_dict()
    except (OSError, RuntimeError) as error:
        raise RequestError(
            f"model.weights: the pretrained weights of {name} could not be fetched: {error}\n"
            "If the nodes are offline, fill the cache from a login node with --smoke, or give a .safetensors file."
        ) from None


def _is_users(name: str) -> bool:
    return ":" in name and not name.startswith(TIMM)


def _factory(name: str) -> Callable[..., Any]:
    # Each library takes seconds to import, so only the one that is needed is.
    if _is_users(name):
        return _users_factory(name)
    if name.startswith(TIMM):
        import timm

        own = name.removeprefix(TIMM)
        if ":" not in own and not timm.is_model(own):
            raise RequestError(f"model.name: timm has no model {own}. {suggest(own, timm.list_models())}")
        return lambda **args: timm.create_model(own, **args)
    import torchvision.models

    names = torchvision.models.list_models(torchvision.models)
    if name.lower() not in names:
        hint = suggest(name, names) or "For one of timm's, write timm/NAME."
        raise RequestError(f"model.name: torchvision has no classifier {name}. {hint}")
    return torchvision.models.get_model_builder(name)


def _users_factory(name: str) -> Callable[..., Any]:
    module_name, _, attribute = name.partition(":")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise RequestError(f"model.name: there is no module {module_name}. Put it in the job's workdir.") from None
    if not hasattr(module, attribute):
        raise RequestError(f"model.name: {module_name} has no {attribute}. {suggest(attribute, dir(module))}")
    return getattr(module, attribute)
