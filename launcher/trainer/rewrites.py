"""The changes that a job makes to the model that its task built. None of them renames a weight."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from launcher.models import dropout, initialisation
from launcher.runtime.distributed.backend import Backend
from launcher.spec.job import Job
from launcher.spec.options.training import Model

RANGE = ".launcher_int8_range"  # what a layer gains when it is trained for int8


def initialised(model: nn.Module, options: Model) -> nn.Module:
    initialisation.initialise(model, options.init)
    if options.zero_last_gamma:
        initialisation.zero_last_gammas(model)
    return model


def for_inference(model: nn.Module, options: Model) -> nn.Module:
    """With the changes that decide what the weights compute."""
    if not options.inplace_abn:
        return model
    from launcher.models.replace_norms import with_inplace_abn  # imports torch's compiler

    return with_inplace_abn(model)


def for_training(model: nn.Module, job: Job, outputs: int, backend: Backend) -> nn.Module:
    options = job.model
    model = for_inference(model, options)
    if options.sync_batch_norm:
        from launcher.models.replace_norms import synchronise

        synchronise(model, backend.sum)  # on one rank too, so that --smoke finds what it would refuse
    if options.dropout:
        dropout.add_dropout(model, outputs, options.dropout)
    if options.drop_block:
        dropout.add_drop_block(model, options.drop_block_in, options.drop_block_size)
    initialisation.freeze(model, job.optimizer.freeze)
    return model


def quantized_layers(weights: Mapping[str, Any]) -> list[str]:
    return sorted(name.removesuffix(RANGE) for name in weights if name.endswith(RANGE))


def without_int8_ranges(weights: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in weights.items() if not name.endswith(RANGE)}


def add_fake_quantization(model: nn.Module, layers: list[str]) -> None:
    if layers:
        from launcher.compress.quantization import prepare  # imports torchao

        prepare(model, layers)
