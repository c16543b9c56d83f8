"""Drafting a site profile from what Slurm reports about its cluster."""

import getpass
import json
import re
from collections.abc import Sequence

from launcher.launch.schedulers.slurm.commands import call
from launcher.launch.schedulers.slurm.partitions import NodeGroup, read_partitions
from launcher.spec.parse.units import format_memory, format_time_limit
from launcher.spec.parse.variables import escape

TEMPLATE = """\
# What every job on this cluster needs. Use it with `--site {name}`, or with `export LAUNCHER_SITE={name}`.
#
{partitions}
slurm:
  partition: {partition}
  account: {account}
  gpu_flag: {gpu_flag}
# modules: [apptainer]
# container: {{mounts: [/scratch]}}
# env: {{NCCL_SOCKET_IFNAME: ib0, NCCL_DEBUG: WARN}}
# runs_dir: /scratch/${{USER}}/runs
"""


def draft_site() -> tuple[str, str] | None:
    """Return the name and the text of a site profile for this cluster, or None if no Slurm answers."""
    if not (cluster := read_partitions()):
        return None
    config = dict(re.findall(r"(?m)^(\w+)\s*= (\S+)", call("scontrol", "show", "config").stdout))
    user = call("sacctmgr", "-nP", "show", "user", getpass.getuser(), "format=DefaultAccount")
    name = re.sub(r"[^\w-]+", "-", config.get("ClusterName", "cluster")).lower()
    account = None if user.returncode else next(iter(user.stdout.split()), None)
    return name, site_text(name, cluster, account, config.get("SelectType") == "select/cons_tres")


def site_text(name: str, cluster: Sequence[NodeGroup], account: str | None, counts_gpus: bool) -> str:
    """Return the site profile's YAML. `counts_gpus` says that this Slurm accepts --gpus-per-node, not only --gres."""
    kinds = dict.fromkeys(map(_describe, cluster))
    chosen = max(cluster, key=lambda nodes: (bool(nodes.gpus), nodes.is_default, nodes.count))
    return TEMPLATE.format(
        name=name,
        partitions="\n".join(kinds),
        partition=json.dumps(escape(chosen.partition)),
        account=json.dumps(account and escape(account)),
        gpu_flag="gpus-per-node" if counts_gpus else "gres",
    )


def _describe(nodes: NodeGroup) -> str:
    """Return a YAML comment line that describes a group of nodes."""
    gpus = ", ".join(f"{count} {kind or 'GPUs'}" for kind, count in nodes.gpus.items()) or "no GPU"
    size = f"{nodes.cpus} CPUs, {format_memory(nodes.megabytes)}, {gpus}"
    return f"#   {nodes.partition}: {nodes.count} node(s) with {size}; time {format_time_limit(nodes.minutes)}"
