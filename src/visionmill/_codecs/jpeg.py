"""JPEG through libjpeg-turbo."""

from __future__ import annotations

from typing import NamedTuple

import simplejpeg

from visionmill._runtime.arrays import Array, Size

# libjpeg's warnings about lost data. Its other warnings are about quirks of real cameras.
_DAMAGE = ("premature end", "bad huffman", "bad arithmetic", "instead of rst")


class DamagedJpeg(ValueError):
    """Part of the picture is missing; a lenient decoder would paint it grey."""


class Planes(NamedTuple):
    """YCbCr 4:2:0 as JPEG has it: full range, chroma centred on each 2 x 2 block.

    `luma` is padded to even sides, because the encoder reads the padding of an odd `size`.
    """

    luma: Array
    blue: Array
    red: Array
    size: Size


def decode(content: bytes) -> Array | None:
    """RGB pixels, or None for a file with a quirk that needs a more forgiving decoder."""
    try:
        pixels: Array = simplejpeg.decode_jpeg(content, "RGB", strict=True)
    except ValueError as error:
        if any(sign in str(error).lower() for sign in _DAMAGE):
            raise DamagedJpeg(f"it is cut off or damaged ({error})") from error
        return None
    return pixels


def encode(image: Array, quality: int) -> bytes:
    space, sampling = ("RGB", "420") if image.shape[2] == 3 else ("GRAY", "Gray")
    return bytes(simplejpeg.encode_jpeg(image, quality, space, sampling, fastdct=False))


def encode_planes(planes: Planes, quality: int) -> bytes:
    width, height = planes.size
    luma = planes.luma[:height, :width]
    return bytes(simplejpeg.encode_jpeg_yuv_planes(luma, planes.blue, planes.red, quality, False))
