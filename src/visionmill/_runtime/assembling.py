"""Making a frozen dataclass from parts that are right by construction."""

from __future__ import annotations

from typing import Any, TypeVar

T = TypeVar("T")

_new, _set = object.__new__, object.__setattr__


def assembled(kind: type[T], fields: dict[str, Any]) -> T:
    """Without `__init__` or its checks. `fields` must be complete, and becomes the object's own."""
    made = _new(kind)
    _set(made, "__dict__", fields)
    return made
