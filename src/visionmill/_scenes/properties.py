"""What a feature's properties say of its class and its score."""

from __future__ import annotations

import math
from typing import Any

from visionmill._runtime.errors import InputError, Problem, UsageError, excerpt, suggest, warning

UNNAMED_CLASS = "object"
_USUAL_PROPERTIES = ("class_name", "class_id")


def class_names(
    properties: dict[int, dict[str, Any]], asked: str | None, file: str, problems: list[Problem]
) -> list[str]:
    present = {name for own in properties.values() for name, v in own.items() if _is_given(v)}
    if asked and properties and asked not in present:
        cause = f"no feature has a property '{asked}'; {suggest(asked, present)}"
        raise UsageError(cause, file=file, kind="no-class")
    chosen = asked or next((name for name in _USUAL_PROPERTIES if name in present), None)
    if chosen is None:
        if others := sorted(present - {"score"}):
            cause = (
                f"it has no class_name or class_id, so all are of class '{UNNAMED_CLASS}'; "
                f"--class-property takes one of: {', '.join(others[:12])}"
            )
            problems.append(warning("no-class", file, cause))
        return [UNNAMED_CLASS] * len(properties)
    names = []
    for number, own in properties.items():
        value = own.get(chosen)
        if not _is_given(value) or isinstance(value, (list, dict)):
            cause = f"feature {number} has no class: its '{chosen}' is {excerpt(value)}"
            raise InputError(cause, file=file, kind="no-class")
        is_whole = isinstance(value, float) and value.is_integer()
        names.append(str(int(value) if is_whole else value).strip())  # type: ignore[arg-type]
    return names


def _is_given(value: Any) -> bool:
    return value is not None and value == value and bool(str(value).strip())


def score_of(properties: dict[str, Any], number: int, file: str) -> float:
    value = properties.get("score")
    try:
        score = float(value) if _is_given(value) else math.nan  # type: ignore[arg-type]
        if math.isinf(score):
            raise ValueError
        return score
    except (TypeError, ValueError, OverflowError):
        cause = f"feature {number} has a score that is no number: {excerpt(value)}"
        raise InputError(cause, file=file, kind="broken-label") from None
