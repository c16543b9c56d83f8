"""Decoding JPEGs on the GPU, for `data.decode: gpu`.

A loader worker copies each JPEG's bytes to where its pixels would go, and the rank decodes the batch with nvJPEG.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from launcher.data import crops
from launcher.data.decoder import EncodedImage, Pixels
from launcher.errors import UnrecoverableError


class DeferredJpeg(NamedTuple):
    """A JPEG that waits in a row of a batch for the GPU to decode it, and the crop to take from it."""

    length: int  # In bytes.
    box: tuple[int, int, int, int]  # The crop's left, top, width and height.
    flip: bool


def defer_to_gpu(content: bytes, draws: Sequence[float], out: Pixels) -> DeferredJpeg | None:
    """Copy a JPEG's bytes into `out` for the GPU to decode, and choose its crop from the uniform numbers `draws`.

    Return None if the worker must decode the file itself, because it is no ordinary JPEG or does not fit in `out`.
    """
    if len(content) > out.size or not (image := EncodedImage(content)).is_complete_jpeg:
        return None
    out.reshape(-1)[: len(content)] = np.frombuffer(content, np.uint8)
    return DeferredJpeg(len(content), crops.random_box(image.width, image.height, draws), crops.should_flip(draws))


def decode(rows: dict[int, DeferredJpeg], on_host: torch.Tensor, images: torch.Tensor) -> None:
    """Decode and crop the JPEGs that wait in these rows of `on_host`, into the same rows of `images` on the GPU."""
    from torchvision.io import decode_jpeg

    jpegs = [on_host[row].view(-1)[: jpeg.length] for row, jpeg in rows.items()]
    try:
        decoded = decode_jpeg(jpegs, "RGB", images.device)
    except RuntimeError as error:
        raise UnrecoverableError(f"The GPU could not decode a JPEG ({error}). Resume with data.decode=cpu.") from None
    for (row, (_, (left, top, width, height), flip)), pixels in zip(rows.items(), decoded, strict=True):
        crop = pixels[None, :, top : top + height, left : left + width].float()
        resized = functional.interpolate(crop, images.shape[1:3], mode="bilinear", antialias=True)[0].round_()
        images[row] = (resized.flip(2) if flip else resized).permute(1, 2, 0)
