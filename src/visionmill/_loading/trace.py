"""What making one sample, or a group of them, took."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from visionmill._augment.stopwatch import Stopwatch
from visionmill._runtime.arrays import Array, read_only


@dataclass
class Trace:
    """Its time, and each source's index with the stamp that it had."""

    watch: Stopwatch = field(default_factory=Stopwatch)
    stamps: list[tuple[int, str | None]] = field(default_factory=list)
    pictures: int = 0
    decoded: int = 0
    has_failed_reads: bool = False

    def decode(self, decoder: Callable[[], Array]) -> Array:
        before = self.watch.switch("decode")
        image = read_only(decoder())
        self.decoded += 1
        self.watch.switch(before)
        return image
