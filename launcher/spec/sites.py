"""Site profiles: what is true of one cluster, as a layer under every job that runs there."""

import os
from pathlib import Path
from typing import Any

from launcher.errors import RequestError, suggest
from launcher.spec.job import TRAINER_KEYS

VARIABLE = "LAUNCHER_SITE"
OF_ONE_JOB = ("name", "command", "workdir")


def site_files(job_file: Path | None = None) -> dict[str, Path]:
    """By name. The first folder that has one wins."""
    own = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "launcher")
    near = [job_file.parent, job_file.absolute().parent.parent] if job_file else []
    found = [file for folder in (Path(), *near, own) for file in sorted(folder.glob("sites/*.y*ml"))]
    return {file.stem.lower(): file for file in reversed(found)}


def site_files_in_use() -> list[Path]:
    named = Path(os.environ.get(VARIABLE, ""))
    return [*site_files().values(), *[named] * named.is_file()]


def find_site(name: str | None, job_file: Path) -> Path | None:
    # A run's stored job has been through its site, on whatever cluster it is read now.
    if not name and not (job_file.parent / "run.json").exists():
        name = os.environ.get(VARIABLE)
    if not name:
        return None
    if Path(name).is_file() or name.lower().endswith((".yaml", ".yml")):
        return Path(name)
    known = site_files(job_file)
    if name.lower() not in known:
        raise RequestError(
            f"There is no site {name} in ./sites, beside the job's folder, or in ~/.config/launcher/sites. "
            + (suggest(name, sorted(known)) or "On the cluster, `launcher init .` drafts one.")
        )
    return known[name.lower()]


def as_far_as_used(site: dict[str, Any], job: dict[str, Any]) -> dict[str, Any]:
    """A site says how its GPUs, images and trainer are used. That must not ask for them in a job that has none."""

    def given(tree: dict[str, Any], section: str, key: str) -> Any:
        return tree[section].get(key) if isinstance(tree.get(section), dict) else None

    unused = list(TRAINER_KEYS) if job.get("command") else []
    if not (job.get("container") or given(site, "container", "image")):
        unused.append("container")
    site = {key: value for key, value in site.items() if key not in unused}
    gpus = given(job, "resources", "gpus_per_node") or given(site, "resources", "gpus_per_node")
    if gpus in (None, "0") and given(site, "resources", "gpu_type"):
        site["resources"] = {key: value for key, value in site["resources"].items() if key != "gpu_type"}
    return site
