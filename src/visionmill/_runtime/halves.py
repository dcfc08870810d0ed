"""Between float16 and float32, which NumPy converts a value at a time."""

from __future__ import annotations

import cv2
import numpy as np

from visionmill._runtime.arrays import Array

_DEPTHS = {np.dtype(np.float16): cv2.CV_16F, np.dtype(np.float32): cv2.CV_32F}
_HAS_HALVES = int(cv2.__version__.partition(".")[0]) >= 5
_SCALAR = 4  # OpenCV may take so few values for one colour


def copy_as(values: Array, place: Array) -> None:
    """`place[...] = values`, in vectors where the types are those two."""
    differ = values.dtype != place.dtype and {values.dtype, place.dtype} == _DEPTHS.keys()
    if differ and _HAS_HALVES and place.flags.c_contiguous and place.size > _SCALAR:
        rows = np.ascontiguousarray(values).reshape(len(values), -1)
        cv2.add(rows, np.float64(0), place.reshape(rows.shape), dtype=_DEPTHS[place.dtype])
    else:
        place[...] = values
