"""A bent mapping as the two tables that `cv2.remap` takes, with its pixel centres."""

from __future__ import annotations

import cv2
import numpy as np

from visionmill._geometry import matrices
from visionmill._geometry.chain import Mapping
from visionmill._geometry.halving import Patch
from visionmill._geometry.rings import Window
from visionmill._runtime.arrays import Array

_MAP_TOLERANCE = 0.04  # pixels that an interpolated distortion map may be off
_COARSE_STEP = 8


def distortion_maps(
    patch: Patch, mapping: Mapping, window: Window, nudge: float
) -> tuple[Array, Array]:
    """Where each output pixel samples: computed on a coarse grid, as fine as the curves need."""
    left, top, right, bottom = window
    width, height = right - left, bottom - top
    to_opencv = matrices.compose(patch.from_source, matrices.translation(nudge - 0.5, nudge - 0.5))

    def maps_at(step: int, margin: int) -> list[Array]:
        x = left + (np.arange(-margin, -(-width // step) + margin) + 0.5) * step
        y = top + (np.arange(-margin, -(-height // step) + margin) + 0.5) * step
        found = matrices.apply(to_opencv, *mapping.backward(x[None, :], y[:, None]))
        return [values.clip(-1e6, 1e6).astype(np.float32) for values in found]

    step = _COARSE_STEP
    coarse = maps_at(step, 1)
    # A grid distortion gives a row and a column, which cost nothing to compute in full.
    while step > 1 and not any(1 in values.shape for values in coarse):
        # Linear interpolation is off by an eighth of the second difference; at a kink, a quarter.
        inner = [values[1:-1, 1:-1] for values in coarse]
        bend = max(abs(np.diff(v, 2, axis)).max(initial=0) for v in inner for axis in (0, 1))
        if bend / 4 <= _MAP_TOLERANCE:
            full_size = coarse[0].shape[1] * step, coarse[0].shape[0] * step
            map_x, map_y = (
                cv2.resize(values, full_size)[step : step + height, step : step + width]
                for values in coarse
            )
            return map_x, map_y
        step //= 2
        if step > 1:
            coarse = maps_at(step, 1)
    map_x, map_y = (
        np.ascontiguousarray(np.broadcast_to(values, (height, width))) for values in maps_at(1, 0)
    )
    return map_x, map_y
