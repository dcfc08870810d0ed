"""What the decoders of binary files check, and say of one that is damaged."""

from __future__ import annotations

from visionmill._runtime.arrays import SIZE_LIMIT, within_size_limit
from visionmill._runtime.errors import InputError

LFS_POINTER = b"version https://git-lfs"
HEADER_GAP = rb"(?:\s|#[^\n]*\n)+"  # between the values of a PFM or PPM header


def broken(cause: str, file: str, kind: str = "broken-map") -> InputError:
    return InputError(cause, file=file, kind=kind)


def wrong_start(content: bytes, expected: str, file: str) -> InputError:
    if content.startswith(LFS_POINTER):
        return broken("it is a Git LFS pointer, which `git lfs pull` turns into the file", file)
    found = f"it starts with {content[:4]!r}" if content else "it is empty"
    return broken(f"the magic number is wrong: {found}, so it is not {expected}", file)


def check_header_size(width: int, height: int, file: str) -> None:
    if min(width, height) < 1 or not within_size_limit((width, height)):
        cause = f"its header gives an absurd size, {width} x {height}; {SIZE_LIMIT}"
        raise broken(cause, file, "too-large")


def check_length(found: int, needed: int, width: int, height: int, file: str) -> None:
    """Before anything of the header's size is allocated."""
    if found != needed:
        what = (
            "the file is cut off" if found < needed else "the file is longer than its header says"
        )
        cause = f"{what}: {width} x {height} takes {needed:,} bytes of values, and it has {found:,}"
        raise broken(f"{cause}; copy it again, as a binary file", file)
