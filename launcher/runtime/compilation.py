"""torch.compile: when it is used, where its cache is, and that its minutes count as progress."""

import hashlib
import importlib.util
import os
import shlex
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Literal, cast

import torch
from torch import nn

from launcher.errors import RequestError
from launcher.runtime.hooks.hook import Hook
from launcher.runtime.reporter import Reporter

Mode = Literal["eager", "compiled", "cuda-graphs"]

LONG_RUN = 5000  # steps, after which a minute or two of compiling is repaid
MAX_SHAPES = 64
CACHE = "TORCHINDUCTOR_CACHE_DIR"


def choose_mode(
    asked: str | bool, device: torch.device, steps: int, is_built_in: bool, accumulates: bool
) -> tuple[Mode, str | None]:
    """The mode, and a notice if it is less than was asked for."""
    on_gpu = device.type == "cuda"
    if asked is False or (asked == "auto" and not (on_gpu and is_built_in and steps >= LONG_RUN)):
        return "eager", None
    compiler = os.environ.get("CC", "gcc") if on_gpu else os.environ.get("CXX", "g++")
    if lacking := ("Triton" if on_gpu and not importlib.util.find_spec("triton") else None) or (
        None if shutil.which(compiler) else compiler
    ):
        if asked != "auto":
            raise RequestError(f"train.compile needs {lacking}, which the ranks lack. Install it, or set it to false.")
        return "eager", f"The model is not compiled, which would be faster: the ranks lack {lacking}."
    if asked != "cuda-graphs":
        return "compiled", None
    if on_gpu and not accumulates:
        return "cuda-graphs", None
    # A replayed graph overwrites the gradients of the pass before it.
    return "compiled", "The model is compiled without CUDA graphs, which need a GPU and one forward pass a step."


class Traceable(nn.Module):
    """Under DDP, compiling starts at the first `forward` that is not torch's own. A bare `Sequential` has none."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Any, **named: Any) -> Any:
        return self.model(*inputs, **named)


def compiled(model: nn.Module, mode: Mode, cache: Path, reporter: Reporter) -> nn.Module:
    """`cache` outlives a requeue, as the node's /tmp does not."""
    if mode == "eager":
        return model
    from torch._dynamo.callback import callback_handler
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    if os.environ.get(CACHE, default_cache_dir()) == default_cache_dir():  # torch exports its default
        os.environ[CACHE] = str(_plainly_named(cache, Path(default_cache_dir())))
    compiling = ExitStack()
    callback_handler.register_start_callback(lambda *_: compiling.enter_context(reporter.busy()))
    callback_handler.register_end_callback(lambda *_: compiling.close())
    torch._dynamo.config.recompile_limit = MAX_SHAPES
    # A kernel for each image size is faster than one for all, and the same after a resume.
    options = {"mode": "reduce-overhead"} if mode == "cuda-graphs" else {}
    return cast(nn.Module, torch.compile(model, dynamic=False, **options))  # type: ignore[call-overload]


def _plainly_named(cache: Path, links: Path) -> Path:
    """torch puts the path in the compiler's command without quotes, so one with a space is reached by a link."""
    if shlex.quote(str(cache)) == str(cache):
        return cache
    link = links / hashlib.sha256(bytes(cache)).hexdigest()[:16]
    for folder in (cache, links):
        folder.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        link.symlink_to(cache)
    return link


class NewGraphStep(Hook):
    def before_step(self, step: int) -> None:
        torch.compiler.cudagraph_mark_step_begin()
