"""Padding an array for a network, and cutting its prediction back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from visionmill._geometry.rings import Window
from visionmill._runtime.arrays import MAX_SIDE, SIZE_LIMIT, Array, Size, within_size_limit
from visionmill._runtime.errors import UsageError, whole_number


@dataclass(frozen=True, eq=False)
class Padded:
    """The padded `values`; `valid`, false on the padding; and the original's `x1 y1 x2 y2`."""

    values: Array
    valid: Array
    window: Window

    def unpad(self, values: ArrayLike) -> Array:
        """The original's part of an `H x W` or `H x W x C` array of the padded size."""
        values = np.asarray(values)
        if values.shape[:2] != self.valid.shape:
            raise UsageError(
                f"unpad takes H x W or H x W x C with H x W of {self.valid.shape}, "
                f"not {values.shape}"
            )
        left, top, right, bottom = self.window
        return values[top:bottom, left:right]


def pad(
    values: ArrayLike,
    *,
    size: int | Size | None = None,
    multiple: int | Size = 1,
    valid: ArrayLike | None = None,
    position: Literal["center", "top_left"] = "center",
    fill: float | Literal["edge"] = 0,
) -> Padded:
    """An `H x W` or `H x W x C` array, padded to at least `size` and then to a `multiple`.

    Both are one number or (width, height). A `fill` of "edge" repeats the outermost pixels.

    >>> padded = pad(np.ones((375, 1242, 2)), multiple=8)
    >>> padded.values.shape, padded.unpad(padded.values).shape
    ((376, 1248, 2), (375, 1242, 2))
    """
    values = np.asarray(values)
    if values.ndim not in (2, 3) or not values.size:
        raise UsageError(f"pad takes H x W or H x W x C, not an array of shape {values.shape}")
    known = np.ones(values.shape[:2], bool) if valid is None else np.asarray(valid, bool)
    if known.shape != values.shape[:2]:
        raise UsageError(f"valid must be H x W, {values.shape[:2]}, not {known.shape}")
    if position not in ("center", "top_left"):
        raise UsageError(f"position is 'center' or 'top_left', not {position!r}")
    if fill != "edge" and not _holds(values.dtype, fill):
        raise UsageError(f"fill must be 'edge' or a number that {values.dtype} holds, not {fill!r}")
    own = values.shape[1], values.shape[0]
    sides = zip(
        own, _pair("size", 1 if size is None else size), _pair("multiple", multiple), strict=True
    )
    width, height = (-(-max(have, least) // step) * step for have, least, step in sides)
    if not within_size_limit((width, height)):
        raise UsageError(f"the padded array would be {width} x {height}; {SIZE_LIMIT}")
    x, y = ((width - own[0]) // 2, (height - own[1]) // 2) if position == "center" else (0, 0)
    margins = [(y, height - own[1] - y), (x, width - own[0] - x), (0, 0)][: values.ndim]
    if isinstance(fill, str):
        padded = np.pad(values, margins, "edge")
    else:
        padded = np.pad(values, margins, constant_values=fill)
    return Padded(padded, np.pad(known, margins[:2]), (x, y, x + own[0], y + own[1]))


def _pair(name: str, given: int | Size) -> list[int]:
    sides = given if isinstance(given, (tuple, list)) and len(given) == 2 else (given, given)
    return [whole_number(name, side, 1, MAX_SIDE) for side in sides]


def _holds(dtype: np.dtype[np.generic], fill: object) -> bool:
    number = np.asarray(fill)
    if number.ndim or number.dtype.kind not in "biuf":
        return False
    with np.errstate(invalid="ignore"):
        return dtype.kind == "f" or bool(number.astype(dtype) == number)
