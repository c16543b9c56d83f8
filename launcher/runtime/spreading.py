"""Rank 0's work on very many files, with the help of the ranks that would only wait for it."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, TypeVar

from launcher.runtime.backend import Backend, from_first
from launcher.runtime.journal import Journal
from launcher.runtime.stopping import Stopped, StopRequest

T = TypeVar("T")
Spread = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]  # like `map`, for what can be pickled

THREADS, MAX_HELPERS = 16, 32  # more would only crowd the file system
OF_ROUND = 256  # items for each rank. Rounds are short, so that no collective times out, and a stop is heard


def with_help(backend: Backend, journal: Journal, stop: StopRequest, work: Callable[[Spread], T]) -> T:
    """As `from_first`. Raises `Stopped` if the run should stop while there is more to spread."""
    world = backend.world
    helpers = min(world.size, MAX_HELPERS)

    def do_round(function: Callable[[Any], Any], items: list[Any]) -> list[tuple[list[Any], bool]]:
        with journal.busy(), ThreadPoolExecutor(THREADS) as pool:
            own = list(pool.map(function, items[world.rank :: helpers] if world.rank < helpers else []))
            return backend.gather((own, stop.is_set()))

    def spread(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        left, stopping = iter(items), False
        while some := list(islice(left, OF_ROUND * helpers)):
            if stopping:
                raise Stopped
            results, flags = zip(*do_round(*backend.share((function, some))), strict=True)
            yield from (results[number % helpers][number // helpers] for number in range(len(some)))
            stopping = any(flags)

    def lead() -> T:
        try:
            return work(spread)
        finally:
            backend.share(None)

    asked: Any = None
    while not world.is_first and (asked := backend.share(asked)):
        do_round(*asked)
    return from_first(backend, lead)
