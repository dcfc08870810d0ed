"""Linking boxes into tracks, by optimal assignment to where each track is expected."""

from __future__ import annotations

from collections.abc import Iterable
from typing import cast

import numpy as np

from visionmill._runtime.arrays import Array
from visionmill._runtime.extras import import_extra

SIDE = 320  # distances are in pixels of a frame that is stretched to this square
PATIENCE = 10  # frames that a track waits for its next box
_SMOOTHING = 0.3  # the newest step's share in a track's speed
_SHAPE_WEIGHT = 0.5
_WAIT_COST = 0.02  # of the gate, for each frame missed


def link(frames: Iterable[tuple[int, Array]], gate: float) -> list[Array]:
    """For each frame's number and boxes (in shares of the frame), their tracks, counted from 1."""
    solve = import_extra("scipy.optimize", "video", "tracking").linear_sum_assignment
    # A row for each live track: its centre and size, its centre's speed, and so on.
    boxes: Array = np.zeros((0, 4))
    speeds: Array = np.zeros((0, 2))
    ids, seen_at, steps = (cast(Array, np.zeros(0, np.int64)) for _ in range(3))
    result, count = [], 0
    for number, corners in frames:
        found = np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]])
        found = found.astype(np.float64) * SIDE
        live = number - seen_at <= PATIENCE + 1
        boxes, speeds, ids, seen_at, steps = (a[live] for a in (boxes, speeds, ids, seen_at, steps))
        waits = (number - seen_at)[:, None]
        expected = boxes[:, :2] + speeds * waits
        distance = np.linalg.norm(expected[:, None] - found[None, :, :2], axis=2)
        unlike = np.abs(boxes[:, None, 2:] - found[None, :, 2:]).sum(axis=2)
        cost = distance + _SHAPE_WEIGHT * unlike + _WAIT_COST * gate * (waits - 1)
        # Someone far behind must not take over a near person's track.
        heights = boxes[:, None, 3], found[None, :, 3]
        growth = np.abs(heights[0] - heights[1])
        may_match = (distance <= gate) & (growth <= np.maximum(np.minimum(*heights), gate / 2))
        # Counted as a gain over leaving both alone, so that two poor pairs cannot beat a good one.
        gain = np.where(may_match, gate / (1 + cost / gate * 4), 0)
        old, new = solve(gain, maximize=True)
        old, new = old[gain[old, new] > 0], new[gain[old, new] > 0]
        share = np.maximum(_SMOOTHING, 1 / (steps[old] + 1))[:, None]
        speeds[old] += share * ((found[new, :2] - boxes[old, :2]) / waits[old] - speeds[old])
        boxes[old], seen_at[old] = found[new], number
        steps[old] += 1
        own = np.zeros(len(found), np.int64)
        own[new] = ids[old]
        fresh = np.flatnonzero(own == 0)
        own[fresh] = np.arange(count + 1, count + 1 + len(fresh))
        count += len(fresh)
        boxes, speeds = np.vstack([boxes, found[fresh]]), np.pad(speeds, ((0, len(fresh)), (0, 0)))
        ids, steps = np.append(ids, own[fresh]), np.pad(steps, (0, len(fresh)))
        seen_at = np.append(seen_at, np.full(len(fresh), number))
        result.append(own)
    return result
