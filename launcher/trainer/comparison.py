"""The table that ends a run that prunes or quantizes. It is of `best`, as `export` would write it."""

import io
import math
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from launcher.compress.costs import flops_of, milliseconds
from launcher.runs import files
from launcher.runs.report import compression
from launcher.runtime.checkpoint.format import Checkpoint, read_checkpoint
from launcher.runtime.distributed.backend import run_on_rank_zero
from launcher.runtime.hooks import moving_average
from launcher.runtime.stop_request import StopRequest
from launcher.spec.options.training import read_secret
from launcher.trainer.model_builder import ModelBuilder
from launcher.trainer.rank_context import RankContext

MAX_BATCH, BATCH_MS = 32, 300  # the nodes are paid for meanwhile


def compare(rank: RankContext, stop: StopRequest) -> bool:
    """Returns whether it was finished."""
    job, reporter = rank.job, rank.reporter

    def read_best() -> Checkpoint:
        return read_checkpoint(
            reporter.run.checkpoints / "best", read_secret(job.checkpoint), ["model", moving_average.PART, "best"]
        )

    with reporter.busy():
        best = run_on_rank_zero(rank.backend, read_best)
        model = rank.model_builder.finished(moving_average.scored_weights(best.parts))
    score = best.parts["best"]["score"]
    if job.compress.method == "qat":  # so far, int8 has only been imitated
        if (scores := replace(rank, model=_OnCpu(model)).validate(stop)) is None:
            return False
        score = scores[rank.task.score]
    with reporter.busy():
        run_on_rank_zero(rank.backend, lambda: _write(rank, best, model, score))
    return True


def _write(rank: RankContext, best: Checkpoint, model: nn.Module, score: float | None) -> None:
    start = best.architecture["before"]
    if score is None or not math.isfinite(score - start["score"]):
        rank.reporter.notice(f"{rank.task.score} is not finite, so the models are not compared. Check the scores.")
        return
    original = replace(rank.model_builder, widths=start["widths"])
    before, batch = _measured(original, original.plain(), None)  # what it costs does not depend on its weights
    after, _ = _measured(rank.model_builder, model, batch)
    about = {"format": compression.FORMAT, "step": best.position["step"], "score": rank.task.score, "batch": batch}
    sides = {"before": before | {"score": start["score"]}, "after": after | {"score": score}}
    files.replace_records(rank.reporter.run.compression, [about | sides])
    for line in compression.as_lines(compression.comparison(rank.reporter.run)):
        rank.reporter.notice(line)


def _measured(model_builder: ModelBuilder, model: nn.Module, batch: int | None) -> tuple[dict[str, float], int]:
    content, plain, example = model_builder.program(model), model_builder.plain(), model_builder.task.example_input()
    loaded = torch.export.load(io.BytesIO(content)).module()
    latency = milliseconds(loaded, example, 1)
    batch = batch or max(1, min(MAX_BATCH, int(BATCH_MS / latency)))
    return {
        "parameters": sum(weight.numel() for weight in plain.parameters()),
        "flops": flops_of(plain, example),  # torch does not count those of int8 kernels, which are the same
        "bytes": len(content),
        "latency_ms": latency,
        "batched_ms": milliseconds(loaded, example, batch) / batch,
    }, batch


class _OnCpu(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._run = model.forward  # not as a child, whose buffers a validation would broadcast on the device

    def forward(self, inputs: torch.Tensor) -> Any:
        return tree_map_only(torch.Tensor, lambda output: output.to(inputs.device), self._run(inputs.cpu()))
