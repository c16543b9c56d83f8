"""A checkpoint's model, as a file that needs nothing of ours."""

import io
import sys
from pathlib import Path

import torch

from launcher.models.weight_files import file_content
from launcher.models.weights import load_weights
from launcher.runs.directory import RunDirectory
from launcher.runs.files import replace_file
from launcher.runs.snapshot import Code
from launcher.runtime import averaging
from launcher.runtime.checkpoint import Checkpoint, read_checkpoint, serialized
from launcher.spec.secret import read_secret
from launcher.spec.training import Model
from launcher.tasks import task_named
from launcher.trainer import rewrites


def export_model(run: RunDirectory, source: Path, out: Path) -> None:
    checkpoint = read_checkpoint(source, read_secret(run.job().checkpoint), only=["model", averaging.PART])
    if out.suffix.lower() == ".pt2":
        content = _program(run, checkpoint)
    else:
        tensors = {name: v for name, v in averaging.scored_weights(checkpoint.parts).items() if torch.is_tensor(v)}
        content = serialized(tensors) if out.suffix.lower() == ".safetensors" else file_content(tensors, out.suffix)
        if checkpoint.architecture.get("inplace_abn"):
            print("These weights need a model with InPlace-ABN. A .pt2 file would hold that too.", file=sys.stderr)
    out.parent.mkdir(parents=True, exist_ok=True)
    replace_file(out, content)


def _program(run: RunDirectory, checkpoint: Checkpoint) -> bytes:
    """Traced in evaluation mode, in fp32, for any batch size."""
    code, built = Code.of(run), checkpoint.architecture
    sys.path[:0] = [str(code.root), str(code.start)]  # a user's model, as the run had it
    job = run.job().changed(
        model={"name": built["model"], "args": built["args"], "inplace_abn": built.get("inplace_abn", False)}
    )
    task = task_named(built["task"])(job, built["facts"], torch.device("cpu"))
    model = rewrites.for_inference(task.model(), job.model)
    load_weights(model, averaging.scored_weights(checkpoint.parts), Model(), task.outputs, print)
    example = task.example_input()
    free = dict.fromkeys([0, *range(2, example.dim())] if task.any_size else [0], torch.export.Dim.AUTO)
    program = torch.export.export(task.deployed(model).eval(), (example,), dynamic_shapes=[free])
    content = io.BytesIO()
    torch.export.save(program, content)
    return content.getvalue()
