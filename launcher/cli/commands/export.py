"""`launcher export`."""

from pathlib import Path
from typing import Annotated

import typer

from launcher.cli.arguments import RunName, Which, require_torch
from launcher.errors import RequestError
from launcher.runs import checkpoints
from launcher.runs.lookup import find_run


def export(
    run: RunName,
    out: Annotated[
        Path, typer.Argument(metavar="OUT", help="A .safetensors, .pt, .h5 or .pt2 file.", show_default=False)
    ],
    checkpoint: Which = None,
) -> None:
    """Write a run's model: its weights under their own names, or a program that needs only torch."""
    if out.suffix.lower() not in (*checkpoints.WEIGHT_FILES, ".pt2"):
        raise RequestError(
            f"{out}: the name must end in .safetensors, .pt or .h5 (weights), or .pt2 (the whole model)."
        )
    directory = find_run(run)
    source = checkpoints.choose(directory, checkpoint or "best")
    if not (source / checkpoints.MANIFEST).is_file():
        raise RequestError(f"--checkpoint: {source} is no checkpoint. Give best, latest, or a folder in checkpoints/.")
    require_torch("export")
    from launcher.trainer.export import export_model

    export_model(directory, source, out)
    print(out)
