"""What the phases that prune or quantize share: they score the original model, and compare the result with it."""

import io
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import nn

from launcher.compress.costs import count_flops, median_latency_ms
from launcher.errors import RequestError
from launcher.runs import files
from launcher.runs.report import compression
from launcher.runtime.checkpoint.format import Checkpoint, read_checkpoint
from launcher.runtime.distributed.backend import run_on_rank_zero
from launcher.runtime.hooks import moving_average
from launcher.runtime.stop_request import Stopped, StopRequest
from launcher.spec.options.training import read_secret
from launcher.trainer.model_builder import ModelBuilder
from launcher.trainer.phases.phase import Phase
from launcher.trainer.rank_context import RankContext

MAX_NAMED_LAYERS = 6  # A notice names at most this many layers.
# The batch whose latency is measured stays small, because the whole allocation waits for the measurement.
MAX_TIMED_BATCH, TIMED_BATCH_MS = 32, 300


class CompressionPhase(Phase):
    """A phase of a run that prunes or quantizes. The run ends with a table that compares the model before and after."""

    def __init__(self, rank: RankContext, restored: Checkpoint | None, stop: StopRequest) -> None:
        super().__init__(rank)
        self._stop = stop
        self.architecture["before"] = restored.architecture["before"] if restored else self._score_original()

    def finish(self) -> bool:
        """Compare the `best` checkpoint, as `export` would write it, with the original. Return False if stopped."""
        rank, parts = self._rank, ["model", moving_average.EMA_PART, "best"]
        path, options = rank.reporter.run.checkpoints / "best", rank.job.checkpoint
        with rank.reporter.busy():
            best = run_on_rank_zero(rank.backend, lambda: read_checkpoint(path, read_secret(options), parts))
            model = rank.model_builder.deployable_model(moving_average.validated_weights(best.parts))
        if (score := self._final_score(best, model)) is None:
            return False
        with rank.reporter.busy():
            run_on_rank_zero(rank.backend, lambda: self._write_comparison(best, model, score))
        return True

    def needs_finishing(self) -> bool:
        return not self._rank.reporter.run.compression.exists()

    def _score_original(self) -> dict[str, object]:
        """Validate the uncompressed model, and return its score and widths. Raise `Stopped` on a stop request."""
        rank = self._rank
        if rank.job.own_modules:
            with rank.reporter.busy():
                run_on_rank_zero(rank.backend, lambda: _check_exportable(rank.model_builder))
        if (scores := rank.validate(self._stop)) is None:
            raise Stopped
        rank.reporter.notice(f"Before {rank.job.compress.method}, {rank.task.score} is {scores[rank.task.score]:.2f}.")
        return {"score": scores[rank.task.score], "widths": rank.model_builder.widths}

    def _final_score(self, best: Checkpoint, model: nn.Module) -> float | None:
        """Return the score of `model`, the exported form of `best`, or None if a stop request interrupted scoring."""
        return math.nan if (score := best.parts["best"]["score"]) is None else score

    def _write_comparison(self, best: Checkpoint, model: nn.Module, score: float) -> None:
        """Measure the original model and the compressed `model`, write compression.json, and show it as a table."""
        rank, original = self._rank, best.architecture["before"]
        if not math.isfinite(score - original["score"]):
            return rank.reporter.notice(f"{rank.task.score} is not finite, so the models are not compared.")
        # A model's costs do not depend on its weights, so the original is rebuilt with random ones.
        original_builder = replace(rank.model_builder, widths=original["widths"])
        before, batch = _measure_costs(original_builder, original_builder.float_model(), None)
        after, _ = _measure_costs(rank.model_builder, model, batch)
        record = {"format": compression.FORMAT, "step": best.position["step"], "score": rank.task.score, "batch": batch}
        record |= {"before": before | {"score": original["score"]}, "after": after | {"score": score}}
        files.replace_records(rank.reporter.run.compression, [record])
        for line in compression.format_table(compression.comparison_table(rank.reporter.run)):
            rank.reporter.notice(line)


class FineTuning(CompressionPhase):
    """The phase after pruning: ordinary training of the trimmed model, for the rest of the run's steps."""


def announce_skipped_layers(rank: RankContext, heading: str, reason_by_layer: Mapping[str, str]) -> None:
    """Tell the user which layers are not compressed, with one notice per reason. Each starts with `heading`."""
    layers_by_reason = defaultdict(list)
    for layer, reason in reason_by_layer.items():
        layers_by_reason[reason].append(layer)
    for reason, layers in layers_by_reason.items():
        if unnamed := layers[MAX_NAMED_LAYERS:]:
            print(*(f"{heading}: {layer}" for layer in layers), sep="\n")
        rest = f", and {len(unnamed)} more that rank 0's log lists" if unnamed else ""
        rank.reporter.notice(f"{heading}, since {reason}: {', '.join(layers[:MAX_NAMED_LAYERS])}{rest}.")


def _check_exportable(builder: ModelBuilder) -> None:
    """Refuse a model that torch.export cannot trace. The final comparison needs the export, hours from now."""
    try:
        builder.export_pt2(builder.float_model())
    except RequestError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise RequestError(f"compress: the result could not be exported ({reason}). Change the model.") from None


def _measure_costs(builder: ModelBuilder, model: nn.Module, batch: int | None) -> tuple[dict[str, float], int]:
    """Return the size and CPU latency of `model` as exported, and the batch size that was timed.

    If `batch` is None, a size is chosen for which a batch takes about TIMED_BATCH_MS.
    """
    content, float_model, example = builder.export_pt2(model), builder.float_model(), builder.task.example_input()
    exported = torch.export.load(io.BytesIO(content)).module()
    latency = median_latency_ms(exported, example, 1)
    batch = batch or max(1, min(MAX_TIMED_BATCH, int(TIMED_BATCH_MS / latency)))
    return {
        "parameters": sum(weight.numel() for weight in float_model.parameters()),
        # torch cannot count an int8 model's operations, which are the same as the float model's.
        "flops": count_flops(float_model, example),
        "bytes": len(content),
        "latency_ms": latency,
        "batched_ms": median_latency_ms(exported, example, batch) / batch,
    }, batch
