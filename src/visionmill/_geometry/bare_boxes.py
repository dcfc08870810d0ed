"""Moving a box that has no shape of its own: it stands for the superellipse inside it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from visionmill._geometry import matrices, rings
from visionmill._geometry.chain import Mapping
from visionmill._geometry.matrices import Matrix
from visionmill._runtime.arrays import Array

BoxRule = Literal["rounded", "ellipse", "corners"]

# The superellipse of exponent p reaches along a direction as far as the q-norm, 1/p + 1/q = 1.
_DUAL_EXPONENT = {"rounded": 1.5, "ellipse": 2.0, "corners": 1.0}


def _superellipse(exponent: float) -> Array:
    angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    points = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    outline: Array = points / np.linalg.norm(points, exponent, axis=1, keepdims=True)
    return outline


_UNIT_OUTLINES = {
    "rounded": _superellipse(3),
    "ellipse": _superellipse(2),
    "corners": np.array(rings.rectangle(-1, -1, 1, 1), np.float64),
}
_UNIT_RINGS: dict[str, rings.Ring] = {
    rule: [(x, y) for x, y in outline.tolist()] for rule, outline in _UNIT_OUTLINES.items()
}
_UNIT_AREAS = {rule: rings.signed_area(ring) for rule, ring in _UNIT_RINGS.items()}


def outlines(boxes: Array, rule: BoxRule) -> Array:
    """`N x K x 2`: the shape that each box stands for."""
    low, high = boxes[:, None, :2].astype(np.float64), boxes[:, None, 2:]
    points: Array = (low + high) / 2 + _UNIT_OUTLINES[rule] * (high - low) / 2
    return points


def hidden_share(boxes: Array, holes: Sequence[rings.Ring], support: rings.Ring) -> Array:
    """The share of each box that lies under the holes. All are upright rectangles."""
    left, top, right, bottom = rings.bounds(support)
    edges = np.array([rings.bounds(hole) for hole in holes]).reshape(-1, 2, 2)
    edges = np.minimum(np.maximum(edges, (left, top)), (right, bottom))
    # The holes' edges cut the plane into cells, each wholly hidden or wholly clear.
    covered, inside = [], []
    for axis in (0, 1):
        cuts = np.sort(edges[:, :, axis], axis=None)
        middles = (cuts[1:] + cuts[:-1]) / 2
        covered.append((edges[:, :1, axis] < middles) & (middles < edges[:, 1:, axis]))
        within = np.minimum(np.maximum(cuts, boxes[:, axis, None]), boxes[:, axis + 2, None])
        inside.append(within[:, 1:] - within[:, :-1])
    cells = covered[0].T.astype(np.float32) @ covered[1] > 0
    sides = boxes[:, 2:] - boxes[:, :2]
    hidden = ((inside[0] @ cells) * inside[1]).sum(axis=1)
    return np.asarray(hidden / np.maximum(sides[:, 0] * sides[:, 1], 1e-30))


def move_boxes(boxes: Array, mapping: Mapping, rule: BoxRule) -> tuple[Array, Array]:
    """The moved boxes, and the share of each that is still seen. The mapping has a matrix."""
    matrix, support = mapping.matrix, mapping.support
    assert matrix is not None
    if matrices.keeps_axes(matrix):
        if rings.is_upright_rectangle(support):
            return _move_upright(boxes.astype(np.float64), matrix, rings.bounds(support))
        rule = "corners"
    # Plain Python: for a picture's few boxes, NumPy's cost per call outweighs its speed.
    planes, q = rings.half_planes(support), _DUAL_EXPONENT[rule]
    a, b, c, d, e, f = matrix[:6]
    is_affine, rows = matrices.is_affine(matrix), []
    for left, top, right, bottom in boxes.tolist():
        x, y = (left + right) / 2, (top + bottom) / 2
        wide, high = right - x, bottom - y
        # The outline stays the unit one; the support's edges are brought to it.
        whole = ring = _UNIT_RINGS[rule] if wide and high else ()
        for across, down, offset in planes:
            u, v, height = across * wide, down * high, across * x + down * y + offset
            if height < abs(u) + abs(v) and height < _norm(u, v, q) - rings.SLACK:
                ring = rings.clip(ring, (u, v, height))
        if not ring:
            rows.append((0.0, 0.0, 0.0, 0.0, 0.0))
        elif ring is whole and is_affine:
            x, y = a * x + b * y + c, d * x + e * y + f
            wide, high = _norm(a * wide, b * high, q), _norm(d * wide, e * high, q)
            rows.append((x - wide, y - high, x + wide, y + high, 1.0))
        else:
            placed = matrices.compose(matrices.affine(wide, 0, x, 0, high, y), matrix)
            share = rings.signed_area(ring) / _UNIT_AREAS[rule]
            rows.append((*rings.bounds(rings.transform(ring, placed)), share))
    table = np.array(rows)
    return table[:, :4], table[:, 4]


def _norm(u: float, v: float, q: float) -> float:
    return float((abs(u) ** q + abs(v) ** q) ** (1 / q))


def _move_upright(
    boxes: Array, matrix: Matrix, window: tuple[float, float, float, float]
) -> tuple[Array, Array]:
    left, top, right, bottom = window
    seen = np.minimum(np.maximum(boxes, (left, top, left, top)), (right, bottom, right, bottom))
    sides, seen_sides = boxes[:, 2:] - boxes[:, :2], seen[:, 2:] - seen[:, :2]
    share = seen_sides[:, 0] * seen_sides[:, 1] / np.maximum(sides[:, 0] * sides[:, 1], 1e-30)
    a, b, c, d, e, f = matrix[:6]
    corners = seen.reshape(-1, 2, 2) @ np.array([[a, d], [b, e]]) + (c, f)
    corners.sort(axis=1)
    return corners.reshape(-1, 4), share
