"""What `split` returns."""

from __future__ import annotations

from dataclasses import dataclass, field

from visionmill._jobs.results import DatasetResult


@dataclass(kw_only=True)
class SplitResult(DatasetResult):
    """`splits` counts the output's pictures, and `groups_dealt` the sets of related ones.

    `left_out` lists keys by reason: `variant` (its source is in val or test), `gap` (between the
    blocks of a clip) and `joins-splits` (new, and related to pictures of several splits).
    """

    groups_dealt: int = 0
    left_out: dict[str, list[str]] = field(default_factory=dict)
