"""True HSV changes on 8-bit RGB, without converting to HSV and back.

With V the largest band and C the largest less the smallest, each band lies 0 to C below V. Turning
the hue moves those depths within that range, and saturation and value scale them. Nearly all of it
is sums of bytes, which is faster than OpenCV's conversions, and keeps a hue finer than 2 degrees.
"""

from __future__ import annotations

import cv2
import numpy as np

from visionmill._native import kernels
from visionmill._runtime.arrays import Array

_SIDE = 60.0  # degrees along one side of the hexagon
_SCALAR = 4  # OpenCV takes an array of up to this many values for a scalar


def factors(hue: float, saturation: float, value: float, mode: str) -> kernels.Hsv | None:
    """The `hsv` op's values as `scale_hsv` takes them, if it can."""
    # A turn alone is color_jitter's, which keeps to the bytes that Albumentations gives.
    if mode != "scale" or not (saturation or value) or abs(hue) > _SIDE:
        return None
    return hue, 1 + saturation, 1 + value


def suits(image: Array) -> bool:
    return bool(image.dtype == np.uint8 and image.size > 3 * _SCALAR)


def scale_hsv(image: Array, degrees: float, saturation: float, value: float) -> Array:
    """Turn the hue, and multiply saturation and value, each of which stops at its top."""
    if kernels.takes(image):
        return kernels.scale_hsv(image, (degrees, saturation, value))
    depths = list(cv2.split(image))
    top = _largest(depths)
    for band in depths:
        cv2.subtract(top, band, band)
    chroma = _largest(depths)
    if degrees:
        depths = _turned(depths, chroma, degrees)
    if 0 in (saturation, value) or max(saturation, value) <= 1:  # nothing reaches its top
        for depth in depths:
            cv2.addWeighted(top, value, depth, -value * saturation, 0, depth)
        return np.asarray(cv2.merge(depths))
    new_top = cv2.convertScaleAbs(top, None, value)
    if saturation > 1:
        cv2.max(chroma, cv2.convertScaleAbs(top, top, 1 / saturation), top)
    # The share of the full gain that each pixel can take, in 255ths.
    share = cv2.divide(new_top, top, top, 255 / (value * max(saturation, 1)))
    for depth in depths:
        cv2.multiply(depth, share, depth, value * saturation / 255)
        cv2.subtract(new_top, depth, depth)
    return np.asarray(cv2.merge(depths))


def _largest(bands: list[Array]) -> Array:
    largest: Array = cv2.max(bands[0], bands[1])
    cv2.max(largest, bands[2], largest)
    return largest


def _turned(depths: list[Array], chroma: Array, degrees: float) -> list[Array]:
    """A band moves by as much as the other two differ by more than the rest of the side."""
    rest = cv2.convertScaleAbs(chroma, None, 1 - abs(degrees) / _SIDE)
    reaches = [cv2.add(depth, rest) for depth in depths]
    step, turned = 1 if degrees > 0 else -1, []
    for band, depth in enumerate(depths):
        before, after = (band - step) % 3, (band + step) % 3
        moved = cv2.subtract(depths[before], reaches[after])
        cv2.add(moved, depth, moved)
        cv2.subtract(moved, cv2.subtract(depths[after], reaches[before], rest), moved)
        turned.append(cv2.min(moved, chroma, moved))
    return turned
