"""Optimizers, and their state by parameter name."""

import copy
import importlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from launcher.errors import RequestError
from launcher.spec.options.optimizer import Optimizer, needs_apex

Parameters = dict[str, torch.Tensor]
Groups = list[dict[str, Any]]
GROUP_STEP = "/step"


def _sgd(groups: Groups, options: Optimizer) -> torch.optim.Optimizer:
    sgd = torch.optim.SGD(groups, momentum=options.momentum, nesterov=options.name == "nesterov", fused=True)
    # The fused kernel fills these in its first step. If an overflow skips that step, they stay uninitialised.
    for weight in (weight for group in groups for weight in group["params"] if options.momentum):
        sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    return sgd


def _adam(options: Optimizer, eps: float) -> dict[str, Any]:
    return {"betas": (options.momentum, options.beta2), "eps": options.eps or eps}


def _timm() -> Any:
    return importlib.import_module("timm.optim")


def _apex(kind: str, groups: Groups, options: Optimizer, **settings: Any) -> torch.optim.Optimizer:
    try:
        if groups[0]["params"][0].is_cuda:
            return getattr(importlib.import_module("apex.optimizers"), kind)(groups, lr=options.lr, **settings)
    except (ImportError, RuntimeError):  # the latter, from an apex that was built without its extensions
        pass
    raise RequestError(needs_apex(options.name))


# Both LAMBs would clip by themselves. Here only optimizer.clip_norm does.
OPTIMIZERS: dict[str, Callable[[Groups, Optimizer], torch.optim.Optimizer]] = {
    "sgd": _sgd,
    "nesterov": _sgd,
    "adamw": lambda groups, o: torch.optim.AdamW(groups, **_adam(o, 1e-8), fused=True),
    "lars": lambda groups, o: _timm().Lars(groups, momentum=o.momentum, trust_coeff=o.trust),
    "lamb": lambda groups, o: _timm().Lamb(groups, **_adam(o, 1e-6), max_grad_norm=None),
    "apex-sgd": lambda groups, o: _apex("FusedSGD", groups, o, momentum=o.momentum),
    "apex-adamw": lambda groups, o: _apex("FusedAdam", groups, o, **_adam(o, 1e-8)),
    "apex-lamb": lambda groups, o: _apex(
        "FusedLAMB", groups, o, **_adam(o, 1e-6), max_grad_norm=float("inf"), use_nvlamb=not o.weight_decay
    ),
}


def build_optimizer(
    parameters: Parameters,
    options: Optimizer,
    multipliers: Mapping[str, float] | None = None,
    no_decay: Collection[str] = (),
) -> torch.optim.Optimizer:
    """The first group's rate is the one that is logged."""
    groups: dict[tuple[float, bool], list[torch.Tensor]] = {}
    for name, weight in parameters.items():
        groups.setdefault(((multipliers or {}).get(name, 1), name not in no_decay), []).append(weight)
    settings = [
        {"params": groups[factor, decays], "lr": options.lr * factor, "weight_decay": options.weight_decay * decays}
        | {"always_adapt": decays}  # or, with no decay at all, timm's LARS would be SGD at a hundred times its rate
        for factor, decays in sorted(groups, key=lambda kind: kind[0] != 1)
    ]
    return OPTIMIZERS[options.name](settings, options)


class OptimizerState:
    """The optimizer as a part of a checkpoint, as `parameter/slot`. Its settings always come from the job."""

    def __init__(self, optimizer: torch.optim.Optimizer, parameters: Parameters) -> None:
        self._optimizer, self._parameters = optimizer, parameters

    def state_dict(self) -> dict[str, Any]:
        slots = {name: self._optimizer.state.get(weight, {}) for name, weight in self._parameters.items()}
        # timm and apex count their steps in the groups.
        counted = {GROUP_STEP: group["step"]} if "step" in (group := self._optimizer.param_groups[0]) else {}
        return {f"{name}/{slot}": value for name in slots for slot, value in slots[name].items()} | counted

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for group in self._optimizer.param_groups if GROUP_STEP in state else ():
            group["step"] = copy.deepcopy(state[GROUP_STEP])
        for key, value in state.items():
            name, _, slot = key.rpartition("/")
            if (weight := self._parameters.get(name)) is None:  # it has been frozen since
                continue
            if torch.is_tensor(value):
                # A fused kernel walks memory in order, so a slot must be laid out as its channels-last weight is.
                like_weight = value.shape == weight.shape
                value = torch.empty_like(weight).copy_(value) if like_weight else value.to(weight.device)
            self._optimizer.state[weight][slot] = value
