"""Moving a point for every pixel, where a distortion's forward way must be searched for.

Points are complex numbers, x + iy.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from visionmill._geometry import rings
from visionmill._geometry.chain import Mapping
from visionmill._runtime.arrays import Array

_RUN = 1 << 14  # points at a time, which bounds the memory that a search takes
_STEP = 4  # pixels between the nodes of the table
_CLOSE = 0.1  # pixels: one correction brings a guess this good to about a hundredth
_ROUND_TRIP = 0.01


def forward_many(mapping: Mapping, points: Array) -> tuple[Array, Array]:
    """Where the points land, and whether they have a place at all.

    Past a horizon, or outside the frame that a distortion is defined on, they have none.
    """
    moved, has_place = np.empty_like(points), np.zeros(len(points), bool)
    if mapping.matrix is None and mapping.support and len(points) > _RUN:
        guess = _table(mapping)
        miss = points - _in_runs(mapping.backward, guess(points))
        moved, has_place = guess(points + miss), abs(miss) < _CLOSE
    rest = np.flatnonzero(~has_place)
    moved[rest] = _in_runs(mapping.forward, points[rest])
    has_place[rest] = abs(_in_runs(mapping.backward, moved[rest]) - points[rest]) < _ROUND_TRIP
    return moved, has_place


def _table(mapping: Mapping) -> Callable[[Array], Array]:
    """The forward way, interpolated between nodes that cover the support."""
    left, top, right, bottom = rings.bounds(mapping.support)
    xs, ys = np.arange(left, right + _STEP, _STEP), np.arange(top, bottom + _STEP, _STEP)
    nodes = _in_runs(mapping.forward, (xs + 1j * ys[:, None]).ravel())

    def guess(points: Array) -> Array:
        x, y = (points.real - left) / _STEP, (points.imag - top) / _STEP
        column, row = x.clip(0, len(xs) - 2).astype(int), y.clip(0, len(ys) - 2).astype(int)
        at, x, y = row * len(xs) + column, x - column, y - row
        upper, lower = (nodes[i] * (1 - x) + nodes[i + 1] * x for i in (at, at + len(xs)))
        return np.asarray(upper + (lower - upper) * y)

    return guess


def _in_runs(move: Callable[[Array, Array], tuple[Array, Array]], points: Array) -> Array:
    moved = np.empty_like(points)
    for start in range(0, len(points), _RUN):
        run = slice(start, start + _RUN)
        moved.real[run], moved.imag[run] = move(points.real[run], points.imag[run])
    return moved
