"""Putting `Norm` in the place of a model's batch norms."""

from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional

from launcher.errors import RequestError
from launcher.models.norm import Norm, Total

BatchNorm = nn.modules.batchnorm._BatchNorm
PLAIN = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
RELUS = (functional.relu, functional.relu_, torch.relu, torch.relu_, "relu", "relu_")


def synchronise(model: nn.Module, total: Total) -> None:
    for name, module in list(model.named_modules()):
        if isinstance(module, Norm):
            module.total = total
        elif isinstance(module, BatchNorm):
            known = type(module) in (*PLAIN, nn.SyncBatchNorm) or type(module).__name__ == "BatchNormAct2d"
            if not (known and Norm.can_replace(module)):
                raise RequestError(f"model.sync_batch_norm: {name} is not an ordinary batch norm. Remove the option.")
            model.set_submodule(name, Norm(module, activated=False, total=total))


def with_inplace_abn(model: nn.Module) -> nn.Module:
    """From its graph, because a block may use one ReLU both after a batch norm and after a sum."""
    fused = 0
    for name, module in list(model.named_modules()):
        if type(module).__name__ == "BatchNormAct2d" and isinstance(module.act, nn.ReLU):  # timm's own pair
            module.act = nn.Identity()
            model.set_submodule(name, Norm(module, activated=True, total=None))
            fused += 1
    if any(type(module) in PLAIN for module in model.modules()):
        model = _traced(model)
        for node in list(model.graph.nodes):
            if relu := _relu_after(node, model):
                model.set_submodule(node.target, Norm(model.get_submodule(node.target), activated=True, total=None))
                relu.replace_all_uses_with(relu.args[0])
                model.graph.erase_node(relu)
                fused += 1
        model.recompile()
    if not fused:
        raise RequestError("model.inplace_abn: no batch norm of this model feeds a ReLU. Remove the option.")
    return model


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        """Tracing would fix, for good, what a layer such as DropPath does in training."""
        return isinstance(module, BatchNorm) or not any(type(inner) in PLAIN for inner in module.modules())


def _traced(model: nn.Module) -> Any:
    try:
        evaluating, training = (fx.GraphModule(model, _Tracer().trace(model.train(mode))) for mode in (False, True))
        if evaluating.code != training.code or training.state_dict().keys() != model.state_dict().keys():
            raise ValueError("it takes another path in training")
    except Exception as error:
        raise RequestError(
            f"model.inplace_abn: torch.fx cannot follow this model ({error}). Remove the option."
        ) from None
    return training


def _relu_after(node: Any, model: Any) -> Any:
    """The ReLU that alone takes the output of this node, if that is the only call of a batch norm."""

    def layer(one: fx.Node) -> Any:
        return model.get_submodule(one.target) if one.op == "call_module" else None

    if type(layer(node)) not in PLAIN or not Norm.can_replace(layer(node)):
        return None
    if sum(other.op == "call_module" and other.target == node.target for other in model.graph.nodes) > 1:
        return None
    while len(node.users) == 1:
        [node] = node.users
        if isinstance(layer(node), nn.ReLU) or (node.op in ("call_function", "call_method") and node.target in RELUS):
            return node
        if not isinstance(layer(node), nn.Identity):
            break
    return None
