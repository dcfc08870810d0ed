"""Shrinking by exact halving, on a grid fixed to the source's corner.

On that grid, a source that was halved beforehand gives the same bytes as a whole one.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import cv2
import numpy as np

from visionmill._geometry import matrices, rings
from visionmill._geometry.chain import Mapping, local_scale
from visionmill._geometry.matrices import Matrix
from visionmill._native import kernels
from visionmill._runtime.arrays import Array, by_bands

# Bilinear sampling skips source pixels below this scale, so the source is halved first.
ALIASING_SCALE = 0.5 - 1e-9


class Patch(NamedTuple):
    """Pixels that stand for part of a source: from `origin` on, each `step` source pixels wide."""

    pixels: Array
    origin: tuple[int, int] = (0, 0)
    step: tuple[int, int] = (1, 1)

    @property
    def from_source(self) -> Matrix:
        (x, y), (wide, high) = self.origin, self.step
        return matrices.affine(1 / wide, 0.0, -x / wide, 0.0, 1 / high, -y / high)


def halve(image: Array, x: bool = True, y: bool = True) -> Array:
    """Each pixel the mean of two or four. An odd last row or column counts twice."""
    if kernels.takes(image):
        return kernels.halve_rgb(image, x, y)
    height, width = image.shape[:2]
    extra_x, extra_y = x * (width % 2), y * (height % 2)
    size = (width + extra_x) // (1 + x), (height + extra_y) // (1 + y)

    def halve_bands(bands: Array) -> Array:
        if extra_x or extra_y:
            bands = cv2.copyMakeBorder(bands, 0, extra_y, 0, extra_x, cv2.BORDER_REPLICATE)
        # At exactly one half, bilinear is the mean too, and OpenCV's is faster along one axis.
        method = cv2.INTER_AREA if x and y else cv2.INTER_LINEAR
        return np.asarray(cv2.resize(bands, size, interpolation=method))

    return by_bands(halve_bands, image)


def halvings(mapping: Mapping) -> tuple[int, int]:
    """How often the source is halved along x and along y, so that sampling skips no pixel."""
    x, y = local_scale(mapping)
    return (
        0 if x >= ALIASING_SCALE else math.ceil(math.log2(ALIASING_SCALE / x)),
        0 if y >= ALIASING_SCALE else math.ceil(math.log2(ALIASING_SCALE / y)),
    )


def reduced(image: Array, mapping: Mapping, halved: int = 0) -> Patch:
    """The needed part of the source after its `halvings`, of which `halved` are done already."""
    halvings_x, halvings_y = halvings(mapping)
    if not (halvings_x or halvings_y):
        return Patch(image)
    step_x, step_y = 1 << halvings_x, 1 << halvings_y
    left, top, right, bottom = rings.bounds(mapping.support)
    # Cut on the reduced grid, so that the values are those of halving the whole source.
    x, y = max(0, int(left // step_x) - 1) * step_x, max(0, int(top // step_y) - 1) * step_y
    x_end, y_end = (int(right // step_x) + 2) * step_x, (int(bottom // step_y) + 2) * step_y
    pixels = image[y >> halved : y_end >> halved, x >> halved : x_end >> halved]
    for level in range(halved, max(halvings_x, halvings_y)):
        pixels = halve(pixels, level < halvings_x, level < halvings_y)
    return Patch(pixels, (x, y), (step_x, step_y))
