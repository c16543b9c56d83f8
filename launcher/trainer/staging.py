"""`data.stage`: the ranks of each node share the copying."""

import os
import socket
import time
from pathlib import Path

from launcher.data.pack.staging import copy_shard, place_for_copy
from launcher.errors import RequestError
from launcher.runtime.distributed.backend import Backend, run_on_rank_zero
from launcher.runtime.reporter import Reporter
from launcher.runtime.stop_request import StopRequest
from launcher.spec.options.training import GENERATED, Data
from launcher.spec.pack import is_pack, open_pack


def staged_root(
    data: Data, splits: tuple[str, ...], backend: Backend, reporter: Reporter, stop: StopRequest
) -> Path | None:
    """This node's copy of the shards, if it has a whole one."""
    world, root, host, began = backend.world, Path(str(data.root)), socket.gethostname(), time.monotonic()
    if (disk := data.stage_folder(os.environ)) is None or data.root == GENERATED:
        return None
    if (pack := run_on_rank_zero(backend, lambda: open_pack(root, splits) if is_pack(root) else None)) is None:
        reporter.notice(f"data.stage copies only packed data, so {root} is read in place. See `launcher data pack`.")
        return None
    shards = [shard for split in splits for shard in pack.splits[split].shards]
    folder, copied = Path(), 0
    trouble: Exception | None = None
    mine = shards[world.local_rank :: world.local_size]
    try:
        folder = place_for_copy(Path(disk), pack, shards)
    except OSError as error:
        trouble = error
    # In step with each other, so that no rank waits long in a collective, and a stop is heard.
    while (flags := backend.any([bool(mine) and not trouble, stop.is_set()]))[0] and not flags[1]:
        with reporter.busy():
            try:
                if mine and not trouble:
                    copied += (shard := mine.pop()).bytes * copy_shard(shard, root, folder)
            except (OSError, RequestError) as error:
                trouble = error
            backend.any([False])
    reports = backend.gather((host, copied, trouble))
    if damaged := next((error for _, _, error in reports if isinstance(error, RequestError)), None):
        raise damaged
    if flags[1]:
        return None
    failed = {node: error for node, _, error in reports if error}
    for node, why in list(failed.items())[:1]:
        reporter.notice(f"{len(failed)} node(s) read {root} in place. On {node}: {why}. Choose another data.stage.")
    if gigabytes := sum(count for _, count, _ in reports) / 1e9:
        reporter.notice(f"Copied {gigabytes:.1f} GB to {disk} in {time.monotonic() - began:.0f} s.")
    elif not failed:
        reporter.notice(f"The data is already in {disk}.")
    return None if host in failed else folder
