"""The port at which the ranks meet."""

import os
import socket

# Below the range from which Linux hands out ports, so that none is taken between our look and rank 0's bind.
PORTS = range(20000, 32000)


def free_port() -> int:
    """Supervisors that share a host have different pids, so they start looking in different places."""
    for step in range(len(PORTS)):
        port = PORTS[(os.getpid() + step * 1009) % len(PORTS)]
        with socket.socket() as probe:
            try:
                probe.bind(("", port))
            except OSError:
                continue
        return port
    raise OSError(f"No port from {PORTS.start} to {PORTS.stop} is free on this host.")
