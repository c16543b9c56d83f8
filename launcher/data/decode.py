"""Encoded images to RGB pixels."""

import io
import re
import warnings

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image, ImageOps

Pixels = NDArray[np.uint8]  # height, width, RGB
MAX_PIXELS = 200_000_000
UNREADABLE = (OSError, ValueError, SyntaxError, TypeError, Image.DecompressionBombError)  # Pillow raises each

PPM = re.compile(rb"P6\n(\d+) (\d+)\n255\n")
SEQUENTIAL_FRAME, END = (0xC0, 0xC1), b"\xff\xd9"
BLOCK_ROWS = 16


class Encoded:
    """An image whose size is known before it is decoded, so that the crop can decide how much decoding is needed.

    libjpeg-turbo takes what it reads cleanly. Pillow takes the rest: CMYK, other formats under a JPEG's name, and
    JPEGs with harmless defects. Like torchvision's loader, neither applies EXIF rotation.
    """

    def __init__(self, content: bytes) -> None:
        self._content, self._plain = content, False
        self._raw = PPM.match(content)
        if self._raw:
            self.width, self.height = int(self._raw[1]), int(self._raw[2])
        else:
            try:
                self.height, self.width, colours, _ = simplejpeg.decode_jpeg_header(content)
                self._plain = colours in ("YCbCr", "Gray", "RGB")
            except (ValueError, KeyError):
                self.width, self.height = self._with_pillow().size
        if not 0 < self.height * self.width <= MAX_PIXELS:
            raise ValueError(f"{self.width} x {self.height} is not from 1 to {MAX_PIXELS} pixels")

    @property
    def is_whole_jpeg(self) -> bool:
        return self._plain and self._content.endswith(END)

    def pixels(self) -> Pixels:
        if self._raw:
            flat = np.frombuffer(self._content, np.uint8, self.height * self.width * 3, self._raw.end())
            return flat.reshape(self.height, self.width, 3)
        if self._plain:
            try:
                return simplejpeg.decode_jpeg(self._content)
            except ValueError:
                pass
        return np.asarray(self._with_pillow().convert("RGB"))

    def turned_to_fit(self, shape: tuple[int, ...]) -> Pixels:
        """As its EXIF tag says, if its annotation of this height and width shows that it was seen so."""
        if (self.width, self.height) == tuple(shape) and self.width != self.height:
            return np.asarray(ImageOps.exif_transpose(self._with_pillow()).convert("RGB"))
        return self.pixels()

    def top(self, rows: int, reduction: int) -> tuple[Pixels, int]:
        """At least these rows, and how many times smaller they are: `reduction` (1, 2, 4 or 8), or else 1."""
        if self.is_whole_jpeg:
            # A JPEG is decoded from the top, and the decoder stops at the height that the header gives.
            content: bytes | bytearray = self._content
            height = self.height
            if rows + BLOCK_ROWS < height and (at := _place_of_height(content)):
                content, height = bytearray(content), rows
                content[at : at + 2] = rows.to_bytes(2, "big")
            least = {"min_height": -(-height // reduction), "min_width": -(-self.width // reduction)}
            try:
                # Not strict, or it would complain of the rows that are left over.
                pixels = simplejpeg.decode_jpeg(content, fastupsample=True, strict=False, **least)
                if pixels.shape[:2] == tuple(least.values()):
                    return pixels, reduction
            except ValueError:
                pass
        return self.pixels(), 1

    def _with_pillow(self) -> Image.Image:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about EXIF data, which is not used
            try:
                return Image.open(io.BytesIO(self._content))
            except Image.UnidentifiedImageError:
                raise ValueError("not an image" if self._content else "the file is empty") from None


def as_ppm(pixels: Pixels) -> bytes:
    return b"P6\n%d %d\n255\n" % pixels.shape[1::-1] + pixels.tobytes()


def why_unreadable(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def _place_of_height(jpeg: bytes | bytearray) -> int | None:
    """From segment to segment: a search would find the header of an embedded thumbnail."""
    at = 2
    while at + 9 < len(jpeg) and jpeg[at] == 0xFF and jpeg[at + 1] not in (0xDA, 0xFF):
        if jpeg[at + 1] in SEQUENTIAL_FRAME:
            return at + 5
        at += 2 + (jpeg[at + 2] << 8 | jpeg[at + 3])
    return None
