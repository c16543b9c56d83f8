"""An image as a pack stores it."""

import cv2
import numpy as np
import simplejpeg

from launcher.data.decode import Encoded, as_ppm
from launcher.spec.pack import Encoding


def recoded(content: bytes, encoding: Encoding) -> bytes:
    """Nothing is enlarged, and a JPEG that is small enough keeps its bytes."""
    image = Encoded(content)
    scale = min(1.0, (encoding.short_side or np.inf) / min(image.width, image.height))
    if encoding.kind == "original" or (encoding.kind == "jpeg" and scale == 1 and image.is_whole_jpeg):
        return content
    pixels = image.pixels()
    if scale < 1:
        size = round(image.width * scale), round(image.height * scale)
        pixels = np.asarray(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA), np.uint8)
    if encoding.kind == "raw":
        return as_ppm(pixels)
    return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), encoding.quality, colorsubsampling="420")
