"""A model from its name: torchvision's, `timm/NAME`, or `package.module:factory`."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from launcher.errors import RequestError, suggest

TIMM = "timm/"
CLASSIFIER = "classifier"
# Each kind of model, and the module that has them.
FAMILIES = {
    CLASSIFIER: "torchvision.models",
    "video model": "torchvision.models.video",
    "segmentation model": "torchvision.models.segmentation",
    "detector": "launcher.tasks.detection.yolo",
}


def build_model(name: str, num_classes: int, args: dict[str, Any], family: str = CLASSIFIER) -> nn.Module:
    try:
        model = _factory(name, family)(**{"num_classes": num_classes} | args)
    except TypeError as error:
        if "argument" not in str(error):
            raise
        raise RequestError(f"model.args: {name} is called with num_classes and {args}, but {error}.") from None
    if not isinstance(model, nn.Module):
        raise RequestError(f"model.name: {name} returned {type(model).__name__}, but must return a torch.nn.Module.")
    return model


def published_weights(name: str, args: dict[str, Any], family: str = CLASSIFIER) -> dict[str, torch.Tensor]:
    """With their own head."""
    published: dict[str, Any] = {"pretrained": True} | args if name.startswith(TIMM) else {"weights": "DEFAULT"}
    with fetching(name):
        return _factory(name, family)(**published).state_dict()


@contextmanager
def fetching(name: str) -> Iterator[None]:
    if _is_users(name):
        raise RequestError(f"model.weights: {name} is your own, and has no published weights. Give a file or a run.")
    try:
        yield
    except (OSError, RuntimeError) as error:
        raise RequestError(
            f"model.weights: the pretrained weights of {name} could not be fetched: {error}\n"
            "If the nodes are offline, fill the cache from a login node with --smoke, or give a .safetensors file."
        ) from None


def _is_users(name: str) -> bool:
    return ":" in name and not name.startswith(TIMM)


def _factory(name: str, family: str) -> Callable[..., Any]:
    # Each library takes seconds to import, so only the one that is needed is.
    if _is_users(name):
        return import_user_object(name, "model.name")
    if name.startswith(TIMM) and family == CLASSIFIER:
        import timm

        own = name.removeprefix(TIMM)
        if ":" not in own and not timm.is_model(own):
            raise RequestError(f"model.name: timm has no model {own}. {suggest(own, timm.list_models())}")
        return lambda **args: timm.create_model(own, **args)
    module = importlib.import_module(FAMILIES[family])
    if family == "detector":
        return getattr(module, name.lower())
    import torchvision.models

    names = torchvision.models.list_models(module)
    if name.lower() not in names:
        hint = suggest(name, names) or "For one of timm's, write timm/NAME."
        raise RequestError(f"model.name: torchvision has no {family} {name}. {hint}")
    builder = torchvision.models.get_model_builder(name)
    # By default these would download a body on every rank, and at every restart.
    return partial(builder, weights_backbone=None) if family == "segmentation model" else builder


def import_user_object(name: str, key: str) -> Callable[..., Any]:
    """What `package.module:name` names. `key` is the option that gave it."""
    module_name, _, attribute = name.partition(":")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise RequestError(f"{key}: there is no module {module_name}. Put it in the job's workdir.") from None
    if not hasattr(module, attribute):
        raise RequestError(f"{key}: {module_name} has no {attribute}. {suggest(attribute, dir(module))}")
    return getattr(module, attribute)
