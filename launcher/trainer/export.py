"""A checkpoint's model, as a file that needs nothing of ours."""

import io
import sys
from pathlib import Path

import torch

from launcher.runs.directory import RunDirectory
from launcher.runs.files import replace_file
from launcher.runs.snapshot import Code
from launcher.runtime.checkpoint import Checkpoint, read_checkpoint, serialized
from launcher.spec.secret import read_secret
from launcher.tasks import TASKS


def export_model(run: RunDirectory, source: Path, out: Path) -> None:
    checkpoint = read_checkpoint(source, read_secret(run.job().checkpoint), only=["model"])
    if out.suffix.lower() == ".pt2":
        content = _program(run, checkpoint)
    else:
        content = serialized({name: v for name, v in checkpoint.parts["model"].items() if torch.is_tensor(v)})
    out.parent.mkdir(parents=True, exist_ok=True)
    replace_file(out, content)


def _program(run: RunDirectory, checkpoint: Checkpoint) -> bytes:
    """Traced in evaluation mode, in fp32, for any batch size."""
    code, built = Code.of(run), checkpoint.architecture
    sys.path[:0] = [str(code.root), str(code.start)]  # a user's model, as the run had it
    job = run.job().changed(model={"name": built["model"], "args": built["args"]})
    task = TASKS[built["task"]](job, built["facts"], torch.device("cpu"))
    model = task.model()
    model.load_state_dict(checkpoint.parts["model"])
    program = torch.export.export(model.eval(), (task.example_input(),), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    content = io.BytesIO()
    torch.export.save(program, content)
    return content.getvalue()
