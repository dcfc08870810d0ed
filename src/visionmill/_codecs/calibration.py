"""KITTI's and Middlebury's calibration files. Matrices are as stored: pixel centres on integers."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

import numpy as np

from visionmill._codecs.text import decode_text
from visionmill._runtime.arrays import Array, Size
from visionmill._runtime.errors import InputError, excerpt

MAX_CALIBRATION_BYTES = 1 << 20
_LINE = re.compile(r"\s*(\w+)\s*[:=](.*)")
_PROJECTION = re.compile(r"P_rect_\w+|P\d(_next)?")
_MIDDLEBURY = ("cam0", "cam1")
_Lines = dict[str, tuple[int, str]]  # by key: the line's number, and its value


def decode_calibration(content: bytes, file: str) -> dict[str, Array]:
    """Each rectified camera's 3 x 4 projection, by its key."""
    lines = _lines(content, file)
    if "cam0" in lines or "cam1" in lines:
        left, right = (_projection(lines, key, 3, file) for key in _MIDDLEBURY)
        right[0, 3] = -right[0, 0] * _numbers(lines, "baseline", 1, file)[0]
        if "doffs" in lines:  # the publisher's formula for depth rests on it
            right[0, 2] = left[0, 2] + _numbers(lines, "doffs", 1, file)[0]
        return {"cam0": left, "cam1": right}
    found = {key: _projection(lines, key, 4, file) for key in filter(_PROJECTION.fullmatch, lines)}
    if not found:
        raise missing_key("P_rect_02 (or P2, or cam0)", file)
    return found


def missing_key(key: str, file: str) -> InputError:
    return InputError(f"the calibration has no {key}", file=file, kind="bad-calibration")


def encode_calibration(
    projections: Mapping[str, Array], size: Size | None = None, like: bytes = b""
) -> bytes:
    """`like` is an earlier file. KITTI's lines keep their places, as some readers count them."""
    old = _lines(like, "")
    if "cam0" in projections:
        return _middlebury(projections, size, old)
    lines = {key: value for key, (_, value) in old.items()}
    lines |= {key: _joined(matrix.ravel()) for key, matrix in projections.items()}
    lines |= {key: _joined(size) for key in old if size and key.startswith("S_rect_")}
    return "".join(f"{key}: {value}\n" for key, value in lines.items()).encode()


def _middlebury(projections: Mapping[str, Array], size: Size | None, old: _Lines) -> bytes:
    left, right = (projections[key] for key in _MIDDLEBURY)
    lines = {key: f"[{'; '.join(map(_joined, projections[key][:, :3]))}]" for key in _MIDDLEBURY}
    lines["doffs"] = _joined([right[0, 2] - left[0, 2]])
    lines["baseline"] = _joined([(left[0, 3] - right[0, 3]) / left[0, 0]])
    if size:
        lines |= {"width": str(size[0]), "height": str(size[1])}
    if "ndisp" in old and old["ndisp"][1].isdecimal():  # a bound on disparity
        zoom = left[0, 0] / _numbers(old, "cam0", 9, "")[0]
        lines["ndisp"] = str(math.ceil(int(old["ndisp"][1]) * zoom))
    return "".join(f"{key}={value}\n" for key, value in lines.items()).encode()


def _joined(numbers: Array | Size | list[float]) -> str:
    return " ".join(f"{number + 0.0:.12g}" for number in numbers)


def _lines(content: bytes, file: str) -> _Lines:
    lines: _Lines = {}
    for number, line in enumerate(decode_text(content, file).split("\n"), 1):
        if found := _LINE.fullmatch(line):
            key, value = found[1], found[2].partition("#")[0].strip()
            if lines.setdefault(key, (number, value))[1] != value:
                cause = f"{key} is given twice, with different values; keep one"
                raise InputError(cause, file=file, line=number, kind="bad-calibration")
    return lines


def _projection(lines: _Lines, key: str, columns: int, file: str) -> Array:
    matrix = np.zeros((3, 4))
    matrix[:, :columns] = _numbers(lines, key, 3 * columns, file).reshape(3, columns)
    if not np.linalg.det(matrix[:, :3]) > 0:
        cause = f"{key} is not a camera: its focal lengths must be above 0"
        raise InputError(cause, file=file, line=lines[key][0], kind="bad-calibration")
    return matrix


def _numbers(lines: _Lines, key: str, count: int, file: str) -> Array:
    if key not in lines:
        raise missing_key(key, file)
    line, text = lines[key]
    try:
        numbers = np.array([float(word) for word in re.split(r"[\s;\[\]]+", text) if word])
    except ValueError:
        numbers = np.empty(0)
    if len(numbers) != count or not np.isfinite(numbers).all():
        cause = f"{key} must be {count} number(s) with decimal points, not {excerpt(text)}"
        raise InputError(cause, file=file, line=line, kind="bad-calibration")
    return numbers
