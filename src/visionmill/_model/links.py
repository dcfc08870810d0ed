"""What joins two views, and the camera that took one."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from visionmill._runtime.arrays import Array


@dataclass(frozen=True, eq=False)
class Camera:
    """A pinhole camera.

    matrix: 3 x 3, from a point in space to continuous pixel coordinates.
    """

    matrix: Array


@dataclass(frozen=True, eq=False, repr=False)
class Link:
    """Where each pixel of the view `source` is seen in the view `target`.

    values: float32 pixels; `H x W x 2` for flow, `H x W` for disparity.
    valid: `H x W` booleans. Values are 0 where it is false.
    sparse: the values are single measurements, which must never be blended.
    baseline: for disparity, the distance between the two cameras.
    """

    kind: Literal["flow", "disparity"]
    source: str
    target: str
    values: Array
    valid: Array
    sparse: bool = field(default=False, kw_only=True)
    baseline: float | None = field(default=None, kw_only=True)
