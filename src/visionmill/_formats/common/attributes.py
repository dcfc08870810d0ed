"""Attributes' values, which each format spells in its own way."""

from __future__ import annotations

import math
import re
from typing import Any


def typed(text: str) -> Any:
    """A truth value or number, if it would be written the same again; `007` stays text."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"-?[0-9]{1,15}(\.[0-9]{1,15})?", text):
        value = float(text) if "." in text else int(text)
        return value if str(value) == text else text
    return text


def amount(value: Any, default: float = 0) -> float:
    """An attribute as a number; other formats have 1, 1.0, True, "1" and "true" for one flag."""
    if isinstance(value, str) and value.strip().lower() in ("true", "yes"):
        return 1
    try:
        return found if math.isfinite(found := float(value)) else default
    except (TypeError, ValueError, OverflowError):
        return default
