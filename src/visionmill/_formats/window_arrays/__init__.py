"""Temporal windows as the arrays `rgb`, `mask` and `target` of one .npz file."""

from __future__ import annotations

from visionmill._formats.source import Source
from visionmill._runtime.errors import UsageError

NAME = "npz"
ARRAYS = ("rgb", "mask", "target")


def is_window_arrays(source: Source) -> bool:
    if source.file is None:
        return False
    asked = source.options.format
    return source.file.lower().endswith(".npz") if asked is None else is_named(asked)


def is_named(format: object) -> bool:
    return str(format).strip().lower() == NAME


def refuse_window_arrays(source: Source) -> None:
    if is_window_arrays(source):
        cause = (
            "an .npz of windows has no boxes or frame numbers, so only vm.open, preview and bench "
            "read it; give this command the folder that `windows` made"
        )
        file = source.storage.address(source.file or "")
        raise UsageError(cause, file=file, kind="several-views")
