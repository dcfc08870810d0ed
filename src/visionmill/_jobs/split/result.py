"""What `split` returns."""

from __future__ import annotations

from dataclasses import dataclass, field

from visionmill._jobs.convert.job import ConvertResult


@dataclass
class SplitResult(ConvertResult):
    """`splits` counts the output's pictures, and `groups` the sets of them that were dealt.

    `left_out` lists keys by reason: `variant` (its source is in val or test), `gap` (between the
    blocks of a clip) and `joins-splits` (new, and related to pictures of several splits).
    """

    groups: int = 0
    left_out: dict[str, list[str]] = field(default_factory=dict)
