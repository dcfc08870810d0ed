"""Temporal windows: a pack of frames, and tables over it.

`docs/reference/format-rules.md` gives the form.
"""

from __future__ import annotations

from visionmill._formats.source import Source
from visionmill._runtime.errors import UsageError
from visionmill._runtime.storage import STATE_FOLDER

MANIFEST = "windows.json"
FRAMES = "frames"  # the folder of the pack
TRACKS = "tracks"
STATE = f"{STATE_FOLDER}/windows"
MARK = f"{STATE}/begun"  # written first, so that an unfinished output is known for ours


class HoldsWindows(UsageError):
    """From opening them as single pictures. What can take windows catches this."""

    default_kind = "several-views"


def is_windows(source: Source) -> bool:
    """Whether it is a folder of windows, finished or not. Nothing is listed."""
    storage = source.storage
    if source.file not in (None, MANIFEST):
        return False
    if storage.stamp(MANIFEST) and b'"visionmill-windows"' in storage.read(MANIFEST, 0, 100):
        return True
    return storage.stamp(MARK) is not None


def refuse_windows(source: Source) -> None:
    if is_windows(source):
        raise not_pictures(source.storage.address())


def not_pictures(address: str) -> HoldsWindows:
    cause = (
        "it holds temporal windows, and this command takes single pictures; windows are read by "
        "vm.open, inspect, verify, preview, split and convert --to npz"
    )
    return HoldsWindows(cause, file=address)
