"""What a dataset's long rows hold. The format does not say, so it is told from the rows."""

from __future__ import annotations

from dataclasses import dataclass, field

from visionmill._formats.base import Task
from visionmill._formats.yolo.rows import Row
from visionmill._geometry import rings
from visionmill._runtime.errors import InputError

GLUED_LENGTHS = (9, 13)


@dataclass(frozen=True)
class RowKind:
    """What rows of more than five values hold: polygons, unless this says otherwise."""

    oriented: bool = False
    keypoint_shape: tuple[int, int] | None = None
    keypoint_pairs: tuple[tuple[int, int], ...] | None = None
    # The dataset is of boxes, so a row of 9 or 13 values is boxes that lost their line break.
    mostly_boxes: bool = field(default=False, repr=False)


def guess_kind(rows: list[Row], task: Task | None, file: str) -> RowKind:
    """The kind of a dataset whose data.yaml has no `kpt_shape`, from some of its rows."""
    if task in ("segment", "obb"):
        return RowKind(oriented=task == "obb")
    long_rows = [row.values for row in rows if len(row.values) > 6]
    lengths = {len(values) for values in long_rows}
    if len(lengths) == 1 and _has_visibility_flags(long_rows):
        return RowKind(keypoint_shape=((len(long_rows[0]) - 5) // 3, 3))
    looks_like = None
    if task == "pose" or (len(lengths) == 1 and _seem_to_be_keypoints(long_rows)):
        looks_like = "keypoints; add kpt_shape to data.yaml"
    elif lengths == {7} and all(values[6].is_integer() and values[6] for values in long_rows):
        looks_like = "boxes with a score and a track id; remove those two"
    if looks_like:
        cause = f"the rows look like {looks_like}, or set the task to segment or obb"
        raise InputError(cause, file=file, kind="ambiguous-labels")
    if lengths.issubset(GLUED_LENGTHS) and 2 * len(long_rows) < len(rows):
        return RowKind(mostly_boxes=True)
    return RowKind(oriented=lengths == {9})


def _has_visibility_flags(long_rows: list[list[float]]) -> bool:
    flags = {flag for values in long_rows for flag in values[7::3]}
    if (len(long_rows[0]) - 5) % 3 or not flags <= {0, 1, 2}:
        return False
    # A polygon along the picture's edge has zeros and ones too.
    places = ([value for at, value in enumerate(row) if at < 7 or at % 3 != 1] for row in long_rows)
    return 2 in flags or all(map(_is_box_around_points, places))


def _seem_to_be_keypoints(long_rows: list[list[float]]) -> bool:
    """Each row starts with a box around its points, and most of them spread about its middle."""
    spread = 0
    for values in long_rows:
        if not _is_box_around_points(values):
            return False
        (x, y, width, height), points = values[1:5], _present_points(values)
        left, top, right, bottom = rings.bounds(points or [(x, y)])
        straddles = left < x < right and top < y < bottom
        spread += straddles and max((right - left) / width, (bottom - top) / height) >= 0.45
    return len(long_rows) > 2 and 2 * spread > len(long_rows)


def _present_points(values: list[float]) -> list[tuple[float, float]]:
    return [(x, y) for x, y in zip(values[5::2], values[6::2], strict=False) if x > 0 or y > 0]


def _is_box_around_points(values: list[float]) -> bool:
    x, y, width, height = values[1:5]
    fits = abs(x - 0.5) + width / 2 < 0.51 and abs(y - 0.5) + height / 2 < 0.51
    return fits and all(
        abs(px - x) <= 0.55 * width and abs(py - y) <= 0.55 * height
        for px, py in _present_points(values)
    )
