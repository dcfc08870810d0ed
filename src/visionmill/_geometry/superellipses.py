"""The shapes that bare boxes stand for, as polygons in the square from -1 to 1."""

from __future__ import annotations

import itertools
import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import Literal

import numpy as np

from visionmill._geometry import rings
from visionmill._geometry.rings import HalfPlane, Point, Ring, Side

BoxRule = Literal["rounded", "ellipse", "corners"]

_POINTS = 64
_SHORT_CHORD = 1e-2  # below this, rounding could put a chord's ends in the wrong order
_SAME_POINT = 1e-3


class Shape:
    """A convex polygon that is symmetric about the origin, with a positive area.

    reach: the shape that it samples reaches along a direction as far as that norm of it.
    """

    def __init__(self, ring: Ring, reach: float) -> None:
        self.ring, self.reach, self.points = ring, reach, np.array(ring, np.float64)
        self.area = rings.signed_area(ring)
        sides = list(itertools.pairwise([*ring, ring[0]]))
        normals = [math.atan2(x0 - x1, y1 - y0) for (x0, y0), (x1, y1) in sides]
        self._normals = sorted(normals)
        self._first_peak = normals.index(self._normals[0])
        # Three times round, so that no index needs wrapping.
        self._around = [*ring] * 3
        areas = [(x0 * y1 - x1 * y0) / 2 for (x0, y0), (x1, y1) in sides] * 3
        self._swept = [0.0, *itertools.accumulate(areas)]

    def clipped(self, edges: Sequence[Side]) -> tuple[Ring, float]:
        """What lies inside all the edges' half-planes, and its share of the area."""
        ring = self.ring
        for plane, _, _ in edges:
            ring = rings.clip(ring, plane)
        return ring, rings.signed_area(ring) / self.area

    def cut(self, edges: Sequence[Side], axes: Sequence[Point]) -> tuple[Ring, float]:
        """`clipped` without visiting every point: only those that can be outermost along `axes`.

        edges: in order around their region. Those that miss the shape may be left out.
        """
        # The part's outline is chords along the edges, joined by arcs of the shape.
        chords = []
        for plane, (x0, y0), (x1, y1) in edges:
            if (crossings := self._crossings(plane)) is None:
                continue
            first, leaves, last, returns = crossings
            u, v, _ = plane
            begins, ends = v * first[0] - u * first[1], v * last[0] - u * last[1]
            if (start := v * x0 - u * y0) > begins:
                first, begins = (x0, y0), start
            if (end := v * x1 - u * y1) < ends:
                last, ends = (x1, y1), end
            if begins < ends:
                if math.dist(first, last) < _SHORT_CHORD:
                    return self.clipped(edges)
                chords.append((first, leaves, last, returns))
        if not chords:
            return self.clipped(edges)
        points: list[Point] = []
        arcs, area, whole = [], 0.0, self.area
        _, _, earlier, returned = chords[-1]
        for first, leaves, last, returns in chords:
            area += (first[0] * last[1] - last[0] * first[1]) / 2
            if math.dist(earlier, first) > _SAME_POINT:
                arcs.append((returned, swept := (leaves - returned) % whole))
                area += swept
            else:
                area += (earlier[0] * first[1] - first[0] * earlier[1]) / 2
            points += first, last
            earlier, returned = last, returns
        for u, v in axes if arcs else ():
            peak = self._peak(u, v)
            for at in (peak, peak + len(self.ring) // 2):
                for start, swept in arcs:
                    if (self._swept[at] - start) % whole <= swept:
                        points.append(self._around[at])
        return points, area / whole

    def _peak(self, u: float, v: float) -> int:
        """The index of the point that lies furthest along a direction."""
        return (bisect_left(self._normals, math.atan2(v, u)) + self._first_peak) % len(self.ring)

    def _crossings(self, plane: HalfPlane) -> tuple[Point, float, Point, float] | None:
        """Where the outline leaves a half-plane and returns, each with the area swept so far."""
        u, v, height = plane
        around, half, peak = self._around, len(self.ring) // 2, self._peak(u, v)
        if abs(height) >= u * around[peak][0] + v * around[peak][1]:
            return None
        low = peak + half
        out = bisect_left(around, height, peak + 1, low, key=lambda p: -u * p[0] - v * p[1])
        back = bisect_left(around, -height, low + 1, low + half, key=lambda p: u * p[0] + v * p[1])
        return self._crossing(out, plane) + self._crossing(back, plane)

    def _crossing(self, at: int, plane: HalfPlane) -> tuple[Point, float]:
        """On the side that ends at this point."""
        (u, v, height), (x0, y0), (x1, y1) = plane, self._around[at - 1], self._around[at]
        before = u * x0 + v * y0 + height
        along = before / (before - (u * x1 + v * y1 + height) or 1.0)
        x, y = x0 + along * (x1 - x0), y0 + along * (y1 - y0)
        return (x, y), self._swept[at - 1] + (x0 * y - x * y0) / 2


def _superellipse(exponent: float) -> Shape:
    angles = np.linspace(0, 2 * np.pi, _POINTS, endpoint=False)
    points = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    points /= np.linalg.norm(points, exponent, axis=1, keepdims=True)
    return Shape([(x, y) for x, y in points.tolist()], exponent / (exponent - 1))


SHAPES: dict[BoxRule, Shape] = {
    "rounded": _superellipse(3),
    "ellipse": _superellipse(2),
    "corners": Shape(rings.rectangle(-1.0, -1.0, 1.0, 1.0), 1.0),
}
