"""An image as a pack stores it."""

import cv2
import numpy as np
import simplejpeg

from launcher.data.decode import Encoded, as_ppm
from launcher.spec.pack import Encoding


def recoded(content: bytes, encoding: Encoding) -> bytes:
    """Nothing is enlarged, and a JPEG that would get neither fewer pixels nor fewer bytes is kept as it is."""
    image = Encoded(content)
    if encoding.kind == "original":
        return content
    pixels, scale = image.pixels(), (encoding.short_side or np.inf) / min(image.width, image.height)
    if scale < 1:
        size = round(image.width * scale), round(image.height * scale)
        pixels = np.asarray(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA), np.uint8)
    if encoding.kind == "raw":
        return as_ppm(pixels)
    # Decoding time follows the bytes, and many of ImageNet's small files were saved at a quality near 100.
    again = simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), encoding.quality, colorsubsampling="420")
    return content if scale >= 1 and image.is_whole_jpeg and len(content) <= len(again) else again
