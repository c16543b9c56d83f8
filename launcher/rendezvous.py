"""The address at which the ranks meet rank 0. This module imports only the standard library."""

import os
import re
import socket
import subprocess
from contextlib import suppress


def node_address(node: str) -> str:
    """Return the address by which Slurm reaches `node`. A node's name is only a label, which need not resolve.

    If Slurm does not answer, a node gives its own host name, and any other node keeps its name.
    """
    with suppress(OSError, subprocess.TimeoutExpired):
        shown = subprocess.run(["scontrol", "show", "node", node], capture_output=True, timeout=30, check=False).stdout
        if address := re.search(rb"\bNodeAddr=(\S+)", shown):
            return address[1].decode()
    return socket.gethostname() if node == os.environ.get("SLURMD_NODENAME") else node
