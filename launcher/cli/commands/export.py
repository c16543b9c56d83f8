"""`launcher export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from launcher.cli.arguments import CheckpointName, RunName, require_torch
from launcher.errors import RequestError
from launcher.runs import checkpoints
from launcher.runs.lookup import find_run


def export(
    run: RunName,
    out: Annotated[Path, Argument(metavar="OUT", help="The file to write: .safetensors, .pt, .h5 or .pt2.")],
    checkpoint: CheckpointName = None,
) -> None:
    """Write a run's model to a file: its state dict, or with .pt2 a torch.export program that needs only torch."""
    if out.suffix.lower() not in (*checkpoints.WEIGHT_SUFFIXES, ".pt2"):
        endings = ".safetensors, .pt or .h5 (weights), or .pt2 (the whole model)"
        raise RequestError(f"{out}: the name must end in {endings}.")
    directory = find_run(run)
    source = checkpoints.find_checkpoint(directory, checkpoint or "best")
    if not (source / checkpoints.MANIFEST).is_file():
        raise RequestError(f"--checkpoint: {source} is no checkpoint. Give best, latest, or a folder in checkpoints/.")
    require_torch("export")
    from launcher.trainer.export import export_model

    export_model(directory, source, out)
    print(out)
