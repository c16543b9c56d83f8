"""Encoded images to RGB pixels."""

import io
import warnings

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image

Pixels = NDArray[np.uint8]  # height, width, RGB
MAX_PIXELS = 200_000_000


class Encoded:
    """An image whose size is known before it is decoded, so that the crop can decide how much decoding is needed.

    libjpeg-turbo takes what it reads cleanly. Pillow takes the rest: CMYK, other formats under a JPEG's name, and
    JPEGs with harmless defects. Like torchvision's loader, neither applies EXIF rotation.
    """

    def __init__(self, content: bytes) -> None:
        self._content = content
        try:
            self.height, self.width, colours, _ = simplejpeg.decode_jpeg_header(content)
            self._plain = colours in ("YCbCr", "Gray", "RGB")
        except (ValueError, KeyError):
            self.width, self.height = self._with_pillow().size
            self._plain = False
        if self.height * self.width > MAX_PIXELS:
            raise ValueError(f"{self.width} x {self.height} is more than {MAX_PIXELS} pixels")

    def pixels(self, reduction: int = 1) -> Pixels:
        """Where the format allows, `reduction` (1, 2, 4 or 8) times smaller on each side."""
        if self._plain:
            try:
                height, width = -(-self.height // reduction), -(-self.width // reduction)
                return simplejpeg.decode_jpeg(self._content, min_height=height, min_width=width)
            except ValueError:
                pass
        return np.asarray(self._with_pillow().convert("RGB"))

    def _with_pillow(self) -> Image.Image:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about EXIF data, which is not used
            try:
                return Image.open(io.BytesIO(self._content))
            except Image.UnidentifiedImageError:
                raise ValueError("not an image" if self._content else "the file is empty") from None
