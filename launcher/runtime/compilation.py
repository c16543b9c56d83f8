"""Deciding whether to use torch.compile, and compiling the model with a cache that survives a requeue."""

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

MIN_STEPS_TO_COMPILE = 5000  # A run of this length repays a minute or two of compiling.
MAX_RECOMPILES = 64  # The model is compiled once for each input shape.
CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def choose_mode(
    requested: str | bool, device: torch.device, steps: int, is_built_in: bool, accumulates: bool
) -> tuple[Mode, str | None]:
    """Return how to run the model, and a notice for the user if that is a fallback to a slower mode.

    `requested` is the value of `train.compile`. `auto` compiles only on a GPU, in a long run of `steps` steps, and if
    the job names none of the user's own modules (`is_built_in`). `accumulates` means several forward passes a step.
    """
    on_gpu = device.type == "cuda"
    if requested is False or (requested == "auto" and not (on_gpu and is_built_in and steps >= MIN_STEPS_TO_COMPILE)):
        return "eager", None
    compiler = os.environ.get("CC", "gcc") if on_gpu else os.environ.get("CXX", "g++")
    lacks_triton = on_gpu and not importlib.util.find_spec("triton")
    if lacks_triton or (compiler and not shutil.which(compiler)):
        missing = "Triton" if lacks_triton else compiler
        if requested != "auto":
            raise RequestError(f"train.compile needs {missing}. Install it for the ranks, or set train.compile=false.")
        return "eager", f"Compiling the model would be faster, but the ranks lack {missing}."
    if requested != "cuda-graphs":
        return "compiled", None
    if on_gpu and not accumulates:
        return "cuda-graphs", None
    # Gradients cannot be accumulated, because a replayed CUDA graph overwrites those of the previous pass.
    return "compiled", "The model is compiled without CUDA graphs, which need a GPU and one forward pass a step."


class Traceable(nn.Module):
    """Wraps a model so that torch.compile always finds a `forward` to compile.

    Under DDP, compiling starts at the first `forward` that is not torch's own, and a bare `Sequential` has none.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        return self.model(*inputs, **kwargs)


def compile_model(model: nn.Module, mode: Mode, cache: Path, reporter: Reporter) -> nn.Module:
    """Return the model compiled as `mode` says. The time spent compiling is reported as progress, not as a hang.

    Unless the user chose another folder, kernels are cached in `cache`, which survives a requeue, unlike a node's /tmp.
    """
    if mode == "eager":
        return model
    from torch._dynamo.callback import callback_handler
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # torch itself sets the variable to its default, so only a different value is the user's choice.
    if os.environ.get(CACHE_VARIABLE, default_cache_dir()) == default_cache_dir():
        os.environ[CACHE_VARIABLE] = str(_shell_safe_path(cache, Path(default_cache_dir())))
    compiling = ExitStack()
    callback_handler.register_start_callback(lambda *_: compiling.enter_context(reporter.busy()))
    callback_handler.register_end_callback(lambda *_: compiling.close())
    torch._dynamo.config.recompile_limit = MAX_RECOMPILES
    # Shapes are static: a kernel for each image size is faster than a dynamic one, and is the same after a resume.
    options = {"mode": "reduce-overhead"} if mode == "cuda-graphs" else {}
    return cast(nn.Module, torch.compile(model, dynamic=False, **options))  # type: ignore[call-overload]


def _shell_safe_path(cache: Path, link_dir: Path) -> Path:
    """Return a path to `cache` that needs no shell quoting: `cache` itself, or a symlink to it made in `link_dir`.

    torch puts the path in the compiler's command line without quotes, so a space in it would break the command.
    """
    if shlex.quote(str(cache)) == str(cache):
        return cache
    link = link_dir / hashlib.sha256(bytes(cache)).hexdigest()[:16]
    for folder in (cache, link_dir):
        folder.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        link.symlink_to(cache)
    return link


class NewGraphStep(Hook):
    """Tells torch's CUDA graphs that a new step begins, so that they may overwrite the previous step's outputs."""

    def before_step(self, step: int) -> None:
        torch.compiler.cudagraph_mark_step_begin()
