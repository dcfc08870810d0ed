"""The files of raw floats: PFM, and Middlebury's .flo."""

from __future__ import annotations

import re
import struct

import numpy as np

from visionmill._codecs.binary import (
    HEADER_GAP,
    broken,
    check_header_size,
    check_length,
    wrong_start,
)
from visionmill._runtime.arrays import Array
from visionmill._runtime.errors import UsageError

FLO_MAGIC = b"PIEH"  # 202021.25 as a little-endian float
PFM_MAGIC = re.compile(rb"P[Ff]\s")
_PFM_HEADER = re.compile(
    rb"P([Ff])%b([-+]?\d+)%b([-+]?\d+)%b([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)(\s+)"
    % (HEADER_GAP, HEADER_GAP, HEADER_GAP)
)
_LONGEST_HEADER = 1024


def decode_flo(content: bytes, file: str) -> Array:
    """`H x W x 2` as stored, with its marks for unknown values."""
    if not content.startswith(FLO_MAGIC):
        raise wrong_start(content, "a .flo file, whose number is 202021.25", file)
    if len(content) < 12:
        raise broken("the file is cut off within its header", file)
    width, height = struct.unpack_from("<ii", content, 4)
    check_header_size(width, height, file)
    check_length(len(content) - 12, 8 * width * height, width, height, file)
    return np.frombuffer(content, "<f4", offset=12).reshape(height, width, 2).astype(np.float32)


def encode_flo(flow: Array) -> bytes:
    height, width = flow.shape[:2]
    return FLO_MAGIC + struct.pack("<ii", width, height) + flow.astype("<f4").tobytes()


def decode_pfm(content: bytes, file: str) -> Array:
    """`H x W` or `H x W x 3`, top row first.

    Of the header's scale only the sign counts: datasets store true values, whatever it says.
    """
    if not PFM_MAGIC.match(content):
        raise wrong_start(content, "a PFM file, which starts with PF or Pf", file)
    header = _PFM_HEADER.match(content[:_LONGEST_HEADER])
    if header is None or float(header[4]) == 0:
        raise broken("its header is cut off, or is not width, height and a scale", file)
    width, height, bands = int(header[2]), int(header[3]), 3 if header[1] == b"F" else 1
    check_header_size(width, height, file)
    needed, start = 4 * width * height * bands, _start_of_values(header)
    # A value's first byte may look like a space, so the file's length settles where they start.
    if start < len(content) - needed <= header.end() and content[-needed - 1] == ord("\n"):
        start = len(content) - needed
    elif content[start + needed :] in (b"\n", b"\r\n"):
        content = content[: start + needed]
    check_length(len(content) - start, needed, width, height, file)
    values = np.frombuffer(content, "<f4" if float(header[4]) < 0 else ">f4", offset=start)
    shape = (height, width, 3) if bands == 3 else (height, width)
    return values.reshape(shape)[::-1].astype(np.float32, order="C")


def _start_of_values(header: re.Match[bytes]) -> int:
    """After the end of the scale's line; in a header of one line, after one space."""
    line_end = re.match(rb"[ \t]*\r?\n", header[5])
    return header.start(5) + (line_end.end() if line_end else 1)


def encode_pfm(values: Array) -> bytes:
    if not values.size or values.ndim < 2 or values.shape[2:] not in ((), (1,), (3,)):
        raise UsageError(f"a PFM file holds H x W or H x W x 3 values, not {values.shape}")
    height, width = values.shape[:2]
    header = f"P{'F' if values.shape[2:] == (3,) else 'f'}\n{width} {height}\n-1.0\n"
    return header.encode() + values[::-1].astype("<f4").tobytes()
