"""Calling the pixel kernels. They trust their arguments, so every array is checked here."""

from __future__ import annotations

import ctypes
import functools
import itertools
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from visionmill._native import library
from visionmill._runtime.arrays import Array

_Ring = Sequence[tuple[float, float]]
Hsv = tuple[float, float, float]  # degrees up to 60, and the factors of saturation and value

SAME_COLOURS: Hsv = (0.0, 1.0, 1.0)
MOST_CORNERS = 32
SPARE_NOISE = 7  # bytes that are read past the end of a row's noise
LONGEST_SIDE = 1 << 14  # so that places fit 16.16 bits
_MOST_BYTES = 1 << 31

# The structs of rgb.c and planes.c.
_PICTURE = "P3q"
_WARP = struct.Struct(f"{_PICTURE * 2}6d3dq")
_RECOLOURING = struct.Struct(f"{_PICTURE * 2}3d")
_HALVING = struct.Struct(_PICTURE * 2)
_VARIANT = struct.Struct(f"{_PICTURE * 5}6d3d6d3qPPq")


class Noise(NamedTuple):
    """Bytes for every pixel: each `rows` rows take theirs from the next of `starts` in `bank`."""

    bank: Array
    starts: Sequence[int]
    rows: int


def why_missing() -> str | None:
    return None if _kernels() else library.why_missing() or "it needs an x86-64 CPU with AVX2"


def takes(pixels: Array) -> bool:
    """Whether the kernels are here, and these are 8-bit RGB pixels that they can read."""
    return _kernels() is not None and _is_picture(pixels, 3, 2)


def warp_rgb(
    source: Array,
    backward: Sequence[float],
    ring: _Ring,
    out: Array,
    hsv: Hsv = SAME_COLOURS,
    fill: Sequence[int] | None = None,
) -> None:
    """Draw on the pixels inside a convex ring. Without a fill, the others stay as they are."""
    colour = -1 if fill is None else fill[0] | fill[1] << 8 | fill[2] << 16
    job = _WARP.pack(*_source(source, 3, 2), *_target(out, 3), *backward[:6], *hsv, colour)
    _loaded().vm_warp_rgb(job, _packed(ring))


def scale_hsv(source: Array, hsv: Hsv) -> Array:
    out = np.empty(source.shape, np.uint8)
    _loaded().vm_scale_hsv(_RECOLOURING.pack(*_source(source, 3, 1), *_target(out, 3), *hsv))
    return out


def halve_rgb(source: Array, x: bool, y: bool) -> Array:
    height, width = source.shape[:2]
    out = np.empty(((height + y) >> y, (width + x) >> x, 3), np.uint8)
    _loaded().vm_halve_rgb(_HALVING.pack(*_source(source, 3, 1), *_target(out, 3)))
    return out


def warp_planes(
    sources: Sequence[Array],
    backward: Sequence[float],
    ring: _Ring,
    planes: Sequence[Array],
    colour: Sequence[float],
    fill: Sequence[int],
    noise: Noise,
) -> None:
    """sources: luma and chroma as planes.c wants them. colour: its nine numbers, in its order."""
    (height, width), (bank, starts, rows) = planes[0].shape, noise
    ends = [start + min(rows, height - at * rows) * width for at, start in enumerate(starts)]
    if len(starts) * rows < height or min(starts) < 0 or max(ends) + SPARE_NOISE > len(bank):
        raise ValueError("the noise does not cover the picture")
    if any(plane.shape != ((height + 1) // 2, (width + 1) // 2) for plane in planes[1:]):
        raise ValueError("the planes are not 4:2:0")
    pictures: list[int] = []
    for source, bands in zip(sources, (2, 4), strict=True):
        address, columns, paired_rows, stride = _source(source, bands, 1)
        if columns < 2:
            raise ValueError("a plane is too narrow to sample")
        pictures += address, columns, paired_rows + 1, stride
    for plane in planes:
        pictures += _target(plane[:, :, None], 1)
    places = np.array(starts, np.int64)
    addresses = bank.ctypes.data, places.ctypes.data
    job = _VARIANT.pack(*pictures, *backward[:6], *colour, *fill, *addresses, rows)
    _loaded().vm_warp_planes(job, _packed(ring))


@functools.cache
def _kernels() -> ctypes.CDLL | None:
    found = library.load()
    return found if found and hasattr(found, "vm_has_avx2") and found.vm_has_avx2() else None


def _loaded() -> ctypes.CDLL:
    found = _kernels()
    assert found is not None
    return found


def _is_picture(pixels: Array, bands: int, shortest_side: int) -> bool:
    (height, width, depth), (stride, across, between_bands) = pixels.shape, pixels.strides
    return bool(
        depth == bands == across
        and (between_bands == 1 or bands == 1)
        and pixels.dtype == np.uint8
        and shortest_side <= height <= LONGEST_SIDE
        and shortest_side <= width <= LONGEST_SIDE
        and bands * width <= stride < _MOST_BYTES // height
    )


def _source(pixels: Array, bands: int, shortest_side: int) -> tuple[int, int, int, int]:
    if not _is_picture(pixels, bands, shortest_side):
        raise ValueError(f"the kernels cannot take {pixels.dtype} pixels of {pixels.shape}")
    return pixels.ctypes.data, pixels.shape[1], len(pixels), pixels.strides[0]


def _target(pixels: Array, bands: int) -> tuple[int, int, int, int]:
    if not pixels.flags.writeable:
        raise ValueError("the kernels cannot draw on read-only pixels")
    return _source(pixels, bands, 1)


def _packed(ring: _Ring) -> bytes:
    if len(ring) > MOST_CORNERS:
        raise ValueError("the ring has too many corners")
    return struct.pack(f"q{2 * len(ring)}d", len(ring), *itertools.chain.from_iterable(ring))
