"""`launcher init`."""

import shlex
import shutil
from pathlib import Path
from typing import Annotated

import typer

from launcher.cli.printing import say

SHIPPED = Path(__file__).parents[1] / "shipped"


def init(folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to put them.", show_default=False)]) -> None:
    """Copy the example jobs, image recipes and sbatch templates into a folder, keeping what is there."""
    for source in sorted(path for path in SHIPPED.glob("*/*") if path.is_file()):
        target = folder / source.relative_to(SHIPPED)
        if target.exists():
            say(f"{target} exists, and is kept.")
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
        if source.suffix == ".sh":
            target.chmod(target.stat().st_mode | 0o100)
        print(target)
    say(f"Try: python -m launcher submit {shlex.quote(str(folder / 'jobs' / 'demo.yaml'))} --wait")
