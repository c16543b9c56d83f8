"""torch.compile, whose minutes count as progress."""

from contextlib import ExitStack
from typing import cast

import torch
from torch import nn

from launcher.runtime.journal import Journal


def compiled(model: nn.Module, journal: Journal) -> nn.Module:
    from torch._dynamo.callback import callback_handler

    compiling = ExitStack()
    callback_handler.register_start_callback(lambda *_: compiling.enter_context(journal.busy()))
    callback_handler.register_end_callback(lambda *_: compiling.close())
    return cast(nn.Module, torch.compile(model))
