"""How a RAW picture relates to the scene's colours."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Sensor:
    """The colour camera behind a linear picture."""
