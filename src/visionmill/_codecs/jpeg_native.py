"""Baseline JPEG through our own decoder, which gives libjpeg-turbo's bytes in less time."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

import numpy as np
import simplejpeg

from visionmill._native import kernels, library
from visionmill._runtime.arrays import Array, Size

MOST_HALVINGS = 4

_Decoder = Callable[..., int]
_Window = tuple[int, int, int, int]


def is_here() -> bool:
    return kernels.are_here() and _decoder() is not None


def decode(
    content: bytes, size: Size, halvings: int = 0, window: _Window | None = None
) -> Array | None:
    """RGB pixels; None for a file that is damaged, unusual or of another size.

    halvings: how often the picture is halved, with the bytes of `halving.halve`.
    window: left, top, right and bottom in the halved picture. Other pixels are left undefined.
    """
    decoder = _decoder() if kernels.are_here() else None
    return None if decoder is None else _decode_with(decoder, content, size, halvings, window)


def _decode_with(
    decoder: _Decoder, content: bytes, size: Size, halvings: int, window: _Window | None
) -> Array | None:
    width, height = -(-size[0] >> halvings), -(-size[1] >> halvings)
    pixels = np.empty((height, width, 3), np.uint8)
    edges = window or (0, 0, width, height)
    is_done = decoder(content, len(content), pixels.ctypes.data, *size, halvings, *edges)
    return pixels if is_done else None


@functools.cache
def _decoder() -> _Decoder | None:
    """It is used only if it gives this machine's libjpeg-turbo's bytes for a trial picture."""
    decoder = getattr(library.load(), "vm_decode_jpeg", None)
    if decoder is None:
        return None
    decoder.argtypes = [ctypes.c_char_p, ctypes.c_size_t, ctypes.c_void_p, *[ctypes.c_int] * 7]
    trial = (np.arange(21 * 35 * 3) ** 3 % 251).astype(np.uint8).reshape(21, 35, 3)
    content = simplejpeg.encode_jpeg(trial, 90, "RGB", "420")
    ours = _decode_with(decoder, content, (35, 21), 0, None)
    agrees = ours is not None and np.array_equal(ours, simplejpeg.decode_jpeg(content))
    return decoder if agrees else None
