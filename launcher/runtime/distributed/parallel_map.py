"""Spreading rank 0's work on very many files over the other ranks, which would otherwise only wait for it."""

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
ParallelMap = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]  # like `map`; all values must be picklable

THREADS_PER_RANK, MAX_WORKING_RANKS = 16, 32  # More would only overload the file system.
ITEMS_PER_RANK = 256  # in one round. Rounds are short, so that no collective times out and a stop is noticed soon.


def map_across_ranks(backend: Backend, reporter: Reporter, stop: StopRequest, work: Callable[[ParallelMap], T]) -> T:
    """Call `work(parallel_map)` on rank 0, and return its result on every rank. Every rank must call this.

    `parallel_map(function, items)` acts like `map`, but deals the items out to the ranks, in rounds. It raises
    `Stopped` if the run is asked to stop while rounds remain.
    """
    world = backend.world
    working_ranks = min(world.size, MAX_WORKING_RANKS)

    def run_round(function: Callable[[Any], Any], items: list[Any]) -> list[tuple[list[Any], bool]]:
        """Process this rank's share of `items`. Return each rank's results, and whether it was asked to stop."""
        with reporter.busy(), ThreadPoolExecutor(THREADS_PER_RANK) as pool:
            share = items[world.rank :: working_ranks] if world.rank < working_ranks else []
            return backend.gather((list(pool.map(partial(_call_catching, function), share)), stop.is_set()))

    def parallel_map(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        remaining, stopping = iter(items), False
        while round_items := list(islice(remaining, ITEMS_PER_RANK * working_ranks)):
            if stopping:
                raise Stopped
            results, stop_flags = zip(*run_round(*backend.share((function, round_items))), strict=True)
            for index, item in enumerate(round_items):
                result, error = results[index % working_ranks][index // working_ranks]
                if error:
                    raise RuntimeError(f"{item}: {error}")
                yield result
            stopping = any(stop_flags)

    def work_then_release_ranks() -> T:
        try:
            return work(parallel_map)
        finally:
            backend.share(None)

    # The other ranks serve each round that rank 0 shares with them, until it shares None.
    request: Any = None
    while not world.is_rank_zero and (request := backend.share(request)):
        run_round(*request)
    return run_on_rank_zero(backend, work_then_release_ranks)


def _call_catching(function: Callable[[Any], Any], item: Any) -> tuple[Any, str | None]:
    """Return `(function(item), None)`, or `(None, message)` if the call raises.

    An exception must not escape, because a rank that left the round would keep the others waiting for it.
    """
    try:
        return function(item), None
    except Exception as error:
        traceback.print_exc()
        return None, f"{type(error).__name__}: {error}"
