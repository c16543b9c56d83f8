"""Meeting through MPI, for ranks that a bare mpirun started."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from launcher.errors import RequestError
from launcher.runtime.distributed.world import World


def check_size(library: str, size: int, world: World) -> None:
    """Started by another MPI's mpirun, each process believes that it is rank 0 of 1, and nothing complains."""
    if size != world.size:
        raise RequestError(
            f"{world.size} ranks were started, but {library} counts {size}: they would each train alone. "
            "Start them with the mpirun of that same MPI, or with `srun --mpi=pmix`."
        )


@contextmanager
def agreed_master(world: World) -> Iterator[tuple[str, int]]:
    """The ranks must meet inside, so that none is still in MPI's exchange when another finalizes."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise RequestError(
            f"Under a bare mpirun the ranks meet through mpi4py, which did not load: {error}. "
            "Install the extra `mpi`, or set MASTER_ADDR and MASTER_PORT."
        ) from None
    name = " ".join(MPI.Get_library_version().replace(",", " ").split()[:3])
    check_size(f"mpi4py's {name} (MPI4PY_MPIABI chooses another)", MPI.COMM_WORLD.Get_size(), world)
    one_node = world.size == world.local_size
    if one_node:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    with socket.socket() as probe:
        probe.bind(("", 0))
        mine = ("127.0.0.1" if one_node else socket.gethostname(), probe.getsockname()[1])
    # Not a broadcast: finalizing, MPICH 4.0 waits for each rank that it has sent to, and a rank that has sent
    # nothing in return does not stay to answer.
    yield MPI.COMM_WORLD.alltoall([mine] * world.size)[0]
    MPI.Finalize()  # its work is done, and it does not like the forks of loader workers
