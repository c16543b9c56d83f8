"""`launcher report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from launcher.cli.output.printing import print_left_out
from launcher.errors import DamagedError, RequestError
from launcher.launch import control
from launcher.runs.lookup import find_runs


def report(
    runs: Annotated[list[str], Argument(metavar="RUN...", help="The runs or sweeps to compare.")],
    out: Annotated[Path, Option("--out", "-o", metavar="FILE", help="The HTML file to write.")] = Path("report.html"),
) -> None:
    """Compare runs on one HTML page: curves, differing settings, attempts, and where the GPU-hours went."""
    from launcher.runs.report.page import render_page

    if out.suffix.lower() not in (".html", ".htm"):
        raise RequestError(f"--out: {out} would be replaced by a web page. Give a name that ends in .html.")
    directories = list(dict.fromkeys(run for reference in runs for run in find_runs(reference)))
    left_out: list[DamagedError] = []
    statuses = control.statuses(directories, left_out)
    if not statuses:
        raise left_out[0]
    out.write_text(render_page(statuses, left_out), encoding="utf-8", errors="replace")
    print_left_out(left_out)
    print(out)
