"""The vertices of a PLY file. plyfile is under the GPL, so it is only the tests' oracle."""

from __future__ import annotations

import re

import numpy as np

from visionmill._codecs.binary import broken, wrong_start
from visionmill._runtime.arrays import Array

_LONGEST_HEADER = 1 << 16
_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_OLD_NAMES = ("char", "uchar", "short", "ushort", "int", "uint", "float", "double")
_NAMES = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "float32", "float64")
_TYPES = {
    spelling: np.dtype(name).str[1:]
    for old, name in zip(_OLD_NAMES, _NAMES, strict=True)
    for spelling in (old, name)
}
_PLACE, _COLOUR = ("x", "y", "z"), ("red", "green", "blue")


def decode_ply(content: bytes, file: str) -> tuple[Array, Array | None]:
    """`N x 3` places, and their colours if it has any. Faces are passed over."""
    content = content.removeprefix(b"\xef\xbb\xbf")
    if not content.startswith(b"ply"):
        raise wrong_start(content, "a PLY file", file)
    end = re.search(rb"[\r\n]end_header[ \t]*(\r\n|\n|\r)", content[:_LONGEST_HEADER])
    if end is None:
        raise broken("its header is cut off: there is no end_header", file)
    form, count, row = _header(content[: end.start()].decode("latin-1"), file)
    body, names = content[end.end() :], row.names or ()
    if count * (len(names) if form == "ascii" else row.itemsize) > len(body):
        cause = f"the file is cut off: {len(body):,} bytes cannot hold {count:,} points"
        raise broken(cause, file)
    rows = (
        _text_rows(body, count, row, file) if form == "ascii" else np.frombuffer(body, row, count)
    )
    points = np.column_stack([rows[name] for name in _PLACE])
    points = points.astype(np.float64 if points.itemsize == 8 else np.float32)
    if not set(_COLOUR) <= set(names):
        return points, None
    colours = np.column_stack([rows[name] for name in _COLOUR])
    return points, colours.astype(colours.dtype.newbyteorder("="))


def _header(text: str, file: str) -> tuple[str, int, np.dtype[np.void]]:
    lines = [line.split() for line in re.split(r"[\r\n]", text) if line.split()]
    try:
        form = next(words[1] for words in lines if words[0] == "format")
        starts = [at for at, words in enumerate(lines) if words[0] == "element"]
        _, name, count = lines[starts[0]]
        own = [w for w in lines[starts[0] : [*starts, len(lines)][1]] if w[0] == "property"]
        row = np.dtype([(name, _ORDERS[form] + _TYPES[kind]) for _, kind, name in own])
        if name == "vertex" and int(count) >= 0 and set(_PLACE) <= set(row.names or ()):
            return form, int(count), row
    except (StopIteration, LookupError, ValueError):
        pass
    raise broken("its first element must be `vertex`, of plain numbers with x, y and z", file)


def _text_rows(body: bytes, count: int, row: np.dtype[np.void], file: str) -> Array:
    lines = [line for line in body.decode("latin-1").splitlines() if line.strip()][:count]
    if len(lines) < count:
        raise broken(f"the file is cut off: it has {len(lines):,} of {count:,} points", file)
    try:
        return np.loadtxt(lines, row, comments=None, ndmin=1) if count else np.empty(0, row)
    except ValueError as error:
        raise broken(f"a point is not as the header describes it: {error!s:.120}", file) from None


def encode_ply(points: Array, colours: Array | None) -> bytes:
    """Binary, in the points' own precision."""
    kind = "double" if points.dtype == np.float64 else "float"
    columns = [(name, kind, points[:, at]) for at, name in enumerate(_PLACE)]
    if colours is not None:
        columns += [(name, "uchar", colours[:, at]) for at, name in enumerate(_COLOUR)]
    rows = np.empty(len(points), [(name, "<" + _TYPES[kind]) for name, kind, _ in columns])
    for name, _, values in columns:
        rows[name] = values
    lines = ["ply", "format binary_little_endian 1.0", f"element vertex {len(points)}"]
    lines += [f"property {kind} {name}" for name, kind, _ in columns]
    return "\n".join([*lines, "end_header\n"]).encode() + rows.tobytes()
