"""Rank 0's work on very many files, with the help of the ranks that would only wait for it."""

import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from launcher.runtime.distributed.backend import Backend, run_on_rank_zero
from launcher.runtime.reporter import Reporter
from launcher.runtime.stop_request import Stopped, StopRequest

T = TypeVar("T")
ParallelMap = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]  # like `map`, for what can be pickled

THREADS, MAX_HELPERS = 16, 32  # more would only crowd the file system
OF_ROUND = 256  # items for each rank. Rounds are short, so that no collective times out, and a stop is heard


def map_across_ranks(backend: Backend, reporter: Reporter, stop: StopRequest, work: Callable[[ParallelMap], T]) -> T:
    """As `run_on_rank_zero`. Raises `Stopped` if the run should stop while there is more to spread."""
    world = backend.world
    helpers = min(world.size, MAX_HELPERS)

    def do_round(function: Callable[[Any], Any], items: list[Any]) -> list[tuple[list[Any], bool]]:
        with reporter.busy(), ThreadPoolExecutor(THREADS) as pool:
            own = items[world.rank :: helpers] if world.rank < helpers else []
            return backend.gather((list(pool.map(partial(_caught, function), own)), stop.is_set()))

    def parallel_map(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        left, stopping = iter(items), False
        while some := list(islice(left, OF_ROUND * helpers)):
            if stopping:
                raise Stopped
            results, flags = zip(*do_round(*backend.share((function, some))), strict=True)
            for number, item in enumerate(some):
                result, error = results[number % helpers][number // helpers]
                if error:
                    raise RuntimeError(f"{item}: {error}")
                yield result
            stopping = any(flags)

    def lead() -> T:
        try:
            return work(parallel_map)
        finally:
            backend.share(None)

    asked: Any = None
    while not world.is_rank_zero and (asked := backend.share(asked)):
        do_round(*asked)
    return run_on_rank_zero(backend, lead)


def _caught(function: Callable[[Any], Any], item: Any) -> tuple[Any, str | None]:
    """A rank that left the round would leave the others waiting in it."""
    try:
        return function(item), None
    except Exception as error:
        traceback.print_exc()
        return None, f"{type(error).__name__}: {error}"
