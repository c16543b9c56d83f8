"""`launcher report`."""

from pathlib import Path
from typing import Annotated

import typer

from launcher.errors import RequestError
from launcher.launch import control
from launcher.runs.lookup import find_runs


def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Runs or sweeps.", show_default=False)],
    out: Annotated[Path, typer.Option("--out", "-o", metavar="FILE", help="The page.")] = Path("report.html"),
) -> None:
    """Write one HTML page: curves, differing settings, attempts, and where the GPU-hours went."""
    from launcher.runs.report.page import page

    if out.suffix.lower() not in (".html", ".htm"):
        raise RequestError(f"--out: {out} would be replaced by a web page. Give a name that ends in .html.")
    found = list(dict.fromkeys(run for reference in runs for run in find_runs(reference)))
    out.write_text(page(found, control.statuses(found)), encoding="utf-8", errors="replace")
    print(out)
