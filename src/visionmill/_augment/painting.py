"""Filling chosen pixels with one colour."""

from __future__ import annotations

import cv2
import numpy as np

from visionmill._geometry.moves import Fill
from visionmill._geometry.rings import Window
from visionmill._runtime.arrays import Array, as_pixels, white
from visionmill._runtime.errors import RecipeError

_STRIP = 128  # rows


def fill_values(fill: Fill, image: Array) -> Array:
    """A fill, given in 8-bit levels, as one pixel of this picture."""
    bands = image.shape[2]
    if len(fill) not in (1, bands):
        raise RecipeError(f"the fill has {len(fill)} values, but the picture has {bands} bands")
    return as_pixels(np.array(fill * (bands // len(fill))) * (white(image) / 255), image)


def paint(image: Array, where: Array | list[Window], fill: Fill) -> Array:
    """Set, in place, these windows, or the pixels on which `where` is not zero."""
    pixel = fill_values(fill, image)
    if isinstance(where, list):
        row = np.tile(pixel, (image.shape[1], 1))  # a whole row is copied far faster than a pixel
        for left, top, right, bottom in where:
            image[top:bottom, left:right] = row[left:right]
        return image
    if image.shape[2] > 4:
        image[where > 0] = pixel
        return image
    # OpenCV copies from a picture, not a colour. A strip stays in cache and faults in no pages.
    solid = np.empty_like(image[:_STRIP])
    solid[:] = np.tile(pixel, (image.shape[1], 1))
    for top in range(0, len(image), _STRIP):
        strip = image[top : top + _STRIP]
        cv2.copyTo(solid[: len(strip)], where[top : top + _STRIP], strip)
    return image
