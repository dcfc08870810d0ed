"""A JPEG's size and EXIF block. Pillow takes ten times as long, because it reads every table."""

from __future__ import annotations

import struct
from typing import NamedTuple

from visionmill._runtime.arrays import Size

_FRAMES = (0xC0, 0xC1, 0xC2)  # baseline, extended and progressive
_SCAN, _APP1 = 0xDA, 0xE1
_MODES = {1: "L", 3: "RGB", 4: "CMYK"}
_BYTE_ORDERS = {b"Exif\0\0II*\0": "<", b"Exif\0\0MM\0*": ">"}
_UPRIGHT = 0x0112, 3, 1, 1  # the orientation's tag, as one 16-bit number, which is 1


class Header(NamedTuple):
    size: Size
    exif: bytes | None
    mode: str


def read_header(content: bytes) -> Header | None:
    """None for a file that is at all unusual, damaged ones among them."""
    at, frame, exif = 2, None, None
    while at + 10 <= len(content) and content[at] == 0xFF:
        marker, length = content[at + 1], content[at + 2] << 8 | content[at + 3]
        if marker == _SCAN:
            break
        if marker in _FRAMES and frame is None:
            frame = content[at + 4 : at + 10]
        elif marker == _APP1 and exif is None and content.startswith(b"Exif\0\0", at + 4):
            exif = content[at + 4 : at + 2 + length]
        elif marker < 0xC4 or 0xC4 < marker < 0xDB or marker == 0xFF or length < 2:
            return None
        at += 2 + length
    else:
        return None
    if frame is None or frame[0] != 8 or frame[5] not in _MODES:
        return None
    size = frame[3] << 8 | frame[4], frame[1] << 8 | frame[2]
    return Header(size, exif, _MODES[frame[5]]) if min(size) else None


def is_plainly_upright(exif: bytes) -> bool:
    """Whether a sound EXIF block gives no turn, as most do. False where it takes a closer look."""
    if (order := _BYTE_ORDERS.get(exif[:10])) is None:
        return False
    try:
        start = 6 + struct.unpack_from(f"{order}I", exif, 10)[0]
        end = start + 2 + 12 * struct.unpack_from(f"{order}H", exif, start)[0]
        entries = struct.iter_unpack(f"{order}HHIH2x", exif[start + 2 : end])
    except struct.error:
        return False
    return all(entry == _UPRIGHT for entry in entries if entry[0] == _UPRIGHT[0])
