"""Using MPI to agree on a rendezvous address, for ranks that mpirun started without MASTER_ADDR and MASTER_PORT."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from launcher.errors import RequestError
from launcher.runtime.distributed.world import World


def check_mpi_size(library: str, size: int, world: World) -> None:
    """Raise an error unless `size`, the number of ranks that the MPI `library` counts, is the number that was started.

    Under the mpirun of a different MPI, each process believes that it is rank 0 of 1, and MPI reports no error.
    """
    if size != world.size:
        raise RequestError(
            f"{world.size} ranks were started, but {library} counts {size}: they would each train alone. "
            "Start them with the mpirun of that same MPI, or with `srun --mpi=pmix`."
        )


@contextmanager
def exchange_master_address(world: World) -> Iterator[tuple[str, int]]:
    """Yield rank 0's host and a free port on it, which the ranks exchange through MPI. Finalize MPI afterwards.

    The ranks must rendezvous inside the `with` block, so that none is still in the exchange when another finalizes.
    """
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise RequestError(
            f"Under plain mpirun, the ranks find each other through mpi4py, which did not load: {error}. "
            "Install the extra `mpi`, or set MASTER_ADDR and MASTER_PORT."
        ) from None
    name = " ".join(MPI.Get_library_version().replace(",", " ").split()[:3])
    check_mpi_size(f"mpi4py's {name} (MPI4PY_MPIABI selects another MPI)", MPI.COMM_WORLD.Get_size(), world)
    one_node = world.size == world.local_size
    if one_node:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # Interface 1 is the loopback.
    with socket.socket() as probe:
        probe.bind(("", 0))
        own_address = ("127.0.0.1" if one_node else socket.gethostname(), probe.getsockname()[1])
    # A broadcast could hang. When MPICH 4.0 finalizes, it waits for each rank that it has sent to, and a rank that has
    # sent nothing in return does not stay to answer.
    yield MPI.COMM_WORLD.alltoall([own_address] * world.size)[0]
    MPI.Finalize()  # MPI is no longer needed, and it does not tolerate the forks that start data loader workers.
