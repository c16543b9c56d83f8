"""A checkpoint's model, as a file that needs nothing of ours."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from launcher.models import pruned_widths
from launcher.models.weight_files import file_content
from launcher.runs import files
from launcher.runs.directory import RunDirectory
from launcher.runs.report import compression
from launcher.runs.snapshot import Snapshot
from launcher.runtime.checkpoint.format import Checkpoint, read_checkpoint, serialized
from launcher.runtime.checkpoint.saver import PRUNING
from launcher.runtime.hooks import moving_average
from launcher.spec.options.training import read_secret
from launcher.spec.tasks import TASKS
from launcher.tasks.task import task_named
from launcher.trainer import rewrites
from launcher.trainer.model_builder import ModelBuilder


def export_model(run: RunDirectory, source: Path, out: Path) -> None:
    checkpoint = read_checkpoint(source, read_secret(run.job().checkpoint), only=["model", moving_average.PART])
    suffix, widths = out.suffix.lower(), checkpoint.architecture.get("widths")
    if suffix == ".pt2":
        content = _program(run, checkpoint)
    else:
        weights = rewrites.without_int8_ranges(moving_average.scored_weights(checkpoint.parts))
        tensors = {name: value for name, value in weights.items() if torch.is_tensor(value)}
        notes = {pruned_widths.METADATA: json.dumps(widths)} if widths else {}
        content = serialized(tensors, notes) if suffix == ".safetensors" else file_content(tensors, suffix)
    out.parent.mkdir(parents=True, exist_ok=True)
    files.replace_file(out, content)
    for line in _remarks(run, checkpoint, is_whole=suffix == ".pt2"):
        print(line, file=sys.stderr)


def _remarks(run: RunDirectory, checkpoint: Checkpoint, is_whole: bool) -> Iterator[str]:
    if checkpoint.phase == PRUNING:
        yield "This checkpoint is from before the trim, so the model is no smaller yet. Let the run finish."
    if is_whole:
        if files.read_record(run.compression).get("step") == checkpoint.position["step"]:
            yield from compression.as_lines(compression.comparison(run))
        return
    if checkpoint.architecture.get("inplace_abn"):
        yield "These weights need a model with InPlace-ABN. A .pt2 file would hold that too."
    if checkpoint.architecture.get("widths"):
        yield "These weights need a model with fewer channels, which a .pt2 file would hold too."
        yield "As model.weights of another job, give the run or a .safetensors file: only those say how many."
    if rewrites.quantized_layers(checkpoint.parts["model"]):
        yield "These are the float weights. A .pt2 file would hold the int8 model."


def _program(run: RunDirectory, checkpoint: Checkpoint) -> bytes:
    code, built = Snapshot.of(run), checkpoint.architecture
    sys.path[:0] = [str(code.root), str(code.start)]  # a user's model, as the run had it
    # The checkpoint may be another run's, whose task and model conflict with this run's other options. So these copies
    # are not validated, as `Job.changed` would have them. They only serve to build the model, and are never stored.
    job = run.job()
    model = {"name": built["model"], "args": built["args"], "inplace_abn": built.get("inplace_abn", False)}
    task_name = built["task"] if built["task"] in TASKS else job.task
    job = job.model_copy(update={"task": task_name, "model": job.model.model_copy(update=model)})
    task = task_named(built["task"])(job, built["facts"], torch.device("cpu"))
    model_builder = ModelBuilder(task, job.model, built.get("widths", {}), job.train.channels_last)
    return model_builder.program(model_builder.finished(moving_average.scored_weights(checkpoint.parts)))
