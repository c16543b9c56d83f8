"""This process's place among the ranks."""

import os
from dataclasses import dataclass

from launcher.errors import RequestError


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @classmethod
    def from_environment(cls) -> "World":
        """From torchrun's variables, which rank.sh also sets. Without them, a world of one."""
        if "WORLD_SIZE" not in os.environ:
            return cls()
        if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
            raise RequestError(f"WORLD_SIZE is set, but not {', '.join(missing)}. Set them all, or unset WORLD_SIZE.")
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        return cls(rank, size, int(os.environ.get("LOCAL_RANK", rank)), int(os.environ.get("LOCAL_WORLD_SIZE", size)))

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def cpus(self) -> int:
        """What the supervisor gave this rank, or else its share of the machine."""
        usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        share = int(os.environ.get("LAUNCHER_CPUS", (os.cpu_count() or 1) // self.local_size))
        return max(1, min(usable, share))
