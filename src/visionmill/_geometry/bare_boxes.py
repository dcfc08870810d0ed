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
_UNIT_AREAS = {rule: rings.signed_area(ring.tolist()) for rule, ring in _UNIT_OUTLINES.items()}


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
    boxes = boxes.astype(np.float64)
    if matrices.keeps_axes(matrix):
        if rings.is_upright_rectangle(support):
            return _move_upright(boxes, matrix, rings.bounds(support))
        rule = "corners"
    centres, halves = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2
    planes = rings.half_planes(support)
    # Two more "planes" are the matrix's rows: they measure the output's x and y.
    measures = np.array([matrix[:3], matrix[3:6], *planes]).T
    q = _DUAL_EXPONENT[rule]
    reach = (halves**q @ abs(measures[:2]) ** q) ** (1 / q)
    middle = centres @ measures[:2] + measures[2]
    low, high = middle - reach, middle + reach
    moved = np.concatenate([low[:, :2], high[:, :2]], axis=1)
    area = halves[:, 0] * halves[:, 1] * _UNIT_AREAS[rule]
    share = ((high[:, 2:].min(axis=1) > 0) & (area > 0)).astype(np.float64)
    crosses = low[:, 2:] < -rings.SLACK
    by_outline = crosses.any(axis=1) if matrices.is_affine(matrix) else True
    for row in (share * by_outline).nonzero()[0].tolist():
        ring = (centres[row] + _UNIT_OUTLINES[rule] * halves[row]).tolist()
        for plane, crossed in zip(planes, crosses[row].tolist(), strict=True):
            if crossed:
                ring = rings.clip(ring, plane)
        share[row] = rings.signed_area(ring) / area[row]
        if ring:
            moved[row] = rings.bounds(rings.transform(ring, matrix))
    return moved, share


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
