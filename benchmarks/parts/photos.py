"""The full-size sample photos, as a data set of any length."""

import os
import subprocess
import sys
from pathlib import Path


def linked(root: Path, copies: int) -> Path:
    """`train/` holds each photo so many times, and `val/` a single one."""
    if "SAMPLE_DATA" not in os.environ:
        sys.exit("This benchmark needs real photos: set SAMPLE_DATA (CONTRIBUTING.md says what it holds).")
    photos = sorted(Path(os.environ["SAMPLE_DATA"], "imagenet-fullsize").resolve().glob("*/*"))
    for split, chosen, count in (("train", photos, copies), ("val", photos[:1], 1)):
        for photo in chosen:
            (folder := root / split / photo.parent.name).mkdir(parents=True, exist_ok=True)
            for copy in range(count):
                (folder / f"{copy}-{photo.name}").symlink_to(photo)
    return root


def packed(root: Path, *options: str) -> Path:
    pack = root.with_name("".join(["pack", *options]))
    subprocess.run(
        [sys.executable, "-m", "launcher", "data", "pack", root, pack, *options], check=True, capture_output=True
    )
    return pack
