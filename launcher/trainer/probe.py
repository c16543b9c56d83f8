"""One rank of `check --on-cluster`. It prints what it finds as JSON lines.

A user's image may have none of our dependencies, so this imports only Python's own library until it is asked to.
"""

import ast
import importlib
import importlib.util
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

REPEATS = 5


def report(test: str, work: Callable[[], dict[str, Any]]) -> bool:
    try:
        found = work()
    except Exception as error:
        found = {"error": f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"}
    print(json.dumps({"probe": test, **found}), flush=True)
    return "error" not in found


def imports_of(script: Path, folders: list[Path], seen: set[Path]) -> list[str]:
    """What it imports at its top level, and its own modules do. Those are only read: importing them could train."""
    seen.add(script)
    names = []
    for statement in ast.parse(script.read_bytes(), str(script)).body:
        if isinstance(statement, ast.Import):
            names += [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            names.append(statement.module)
    found = []
    for name in names:
        tops = [folder / name.partition(".")[0] for folder in folders]
        if not any(
            top.with_suffix(".py").is_file() or any(top.glob("*.py")) or any(top.glob("*/*.py")) for top in tops
        ):
            found.append(name)
        paths = [folder.joinpath(*name.split(".")) for folder in folders]
        for own in (file for path in paths for file in (path.with_suffix(".py"), path / "__init__.py")):
            found += imports_of(own, folders, seen) if own.is_file() and own not in seen else []
    return found


def try_imports(modules: list[str], script: str | None) -> dict[str, Any]:
    for name in modules + (imports_of(Path(script), [Path(script).parent, Path()], set()) if script else []):
        importlib.import_module(name)
    torch = sys.modules.get("torch")
    return {"versions": f"Python {sys.version.split()[0]}" + (f", torch {torch.__version__}" if torch else "")}


def try_data(folders: list[str]) -> dict[str, Any]:
    def fail(error: OSError) -> None:
        raise error

    for top in folders:
        walk = os.walk(top, onerror=fail, followlinks=True)
        if (file := next((Path(folder, name) for folder, _, names in walk for name in names), None)) is None:
            raise FileNotFoundError(f"{top} holds no files")
        with file.open("rb") as opened:
            opened.read(2**20)
    return {}


def fastest(work: Callable[[], Any]) -> float:
    """Seconds. `work` returns a tensor, and reading that waits for the device."""
    times = []
    for _ in range(REPEATS + 1):
        began = time.perf_counter()
        work().flatten()[0].item()
        times.append(time.perf_counter() - began)
    return min(times[1:])


def try_torch(gpus: int, backend_name: str) -> bool:
    import torch

    from launcher.runtime.distributed.backend import connect
    from launcher.runtime.distributed.world import find_world

    world, seen = find_world(os.environ), torch.cuda.device_count() if gpus else 0
    device = torch.device("cuda", world.local_rank % seen) if seen else torch.device("cpu")

    def count_gpus() -> dict[str, Any]:
        if seen < gpus:
            raise RuntimeError(f"torch {torch.__version__} sees {seen} GPUs of {gpus}")
        torch.cuda.set_device(device)
        return {"model": torch.cuda.get_device_name(device)}

    def multiply() -> dict[str, Any]:
        side, dtype = (8192, torch.float16) if seen else (1024, torch.float32)
        matrix = torch.randn(side, side, device=device, dtype=dtype)
        return {"gflops": 2 * side**3 / fastest(lambda: matrix @ matrix) / 1e9}

    def reduce() -> dict[str, Any]:
        backend = connect(backend_name, world)
        # NCCL needs a GPU of its own for every rank.
        place = torch.device("cpu") if backend.any([seen < max(gpus, world.local_size)])[0] else device
        backend.use(place)
        tensor = torch.full([2**26 if place.type == "cuda" else 2**22], world.rank + 1.0, device=place)
        if not (backend.sum(tensor) == world.size * (world.size + 1) / 2).all():
            raise ArithmeticError("the sum is wrong")
        seconds = fastest(lambda: backend.sum(tensor))
        backend.close()
        # The bus bandwidth of nccl-tests, which can be held against a link's own speed.
        return {"gb_per_second": tensor.nbytes * 2 * (world.size - 1) / world.size / seconds / 1e9, "on": place.type}

    passed = [not gpus or report("gpus", count_gpus), report("compute", multiply)]
    return all([*passed, world.size == 1 or report("all-reduce", reduce)])


def main(request: dict[str, Any]) -> int:
    passed = [report("imports", lambda: try_imports(request["modules"], request["script"]))]
    passed.append(not request["data"] or report("data", lambda: try_data(request["data"])))
    if importlib.util.find_spec("torch"):
        passed.append(try_torch(request["gpus"], request["backend"]))
    return int(not all(passed))


if __name__ == "__main__":
    os._exit(main(json.loads(sys.argv[1])))  # a collective that failed would hold up Python's own exit
