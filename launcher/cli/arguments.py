"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="The job file.", show_default=False)]
RunName = Annotated[str, typer.Argument(metavar="RUN", help="A run's path, name or job id.", show_default=False)]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as train.epochs=10.", show_default=False)
]
RunDir = Annotated[Path | None, typer.Option(metavar="DIR", help="The run directory. Default: a new one in runs_dir.")]
Wait = Annotated[bool, typer.Option("--wait", help="Follow the run, and exit 1 unless it completes.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Which = Annotated[str | None, typer.Option(metavar="best|latest|PATH", help="The checkpoint. Default: best.")]
