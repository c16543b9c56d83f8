"""`data.decode: gpu`. A worker leaves the JPEG where its pixels would go, and nvJPEG decodes the batch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from launcher.data import crops
from launcher.data.decode import Encoded, Pixels
from launcher.errors import UnrecoverableError


class Undecoded(NamedTuple):
    length: int
    box: tuple[int, int, int, int]
    flip: bool


def leave(content: bytes, draws: Sequence[float], out: Pixels) -> Undecoded | None:
    """None for what the worker must decode itself: odd files, and those that are larger than their crop."""
    if len(content) > out.size or not (image := Encoded(content)).is_whole_jpeg:
        return None
    out.reshape(-1)[: len(content)] = np.frombuffer(content, np.uint8)
    return Undecoded(len(content), crops.random_box(image.width, image.height, draws), crops.flips(draws))


def decode(rows: dict[int, Undecoded], on_host: torch.Tensor, images: torch.Tensor) -> None:
    from torchvision.io import decode_jpeg

    jpegs = [on_host[row].view(-1)[: left.length] for row, left in rows.items()]
    try:
        decoded = decode_jpeg(jpegs, "RGB", images.device)
    except RuntimeError as error:
        raise UnrecoverableError(f"The GPU could not decode a JPEG ({error}). Resume with data.decode=cpu.") from None
    for (row, (_, (left, top, width, height), flip)), pixels in zip(rows.items(), decoded, strict=True):
        crop = pixels[None, :, top : top + height, left : left + width].float()
        resized = functional.interpolate(crop, images.shape[1:3], mode="bilinear", antialias=True)[0].round_()
        images[row] = (resized.flip(2) if flip else resized).permute(1, 2, 0)
