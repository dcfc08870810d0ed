"""Which windows become chips. Their pixels have a say, since blank ones are left out."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import shapely

from visionmill._jobs.arguments import OnProgress
from visionmill._jobs.chip.inputs import LabelledScene
from visionmill._jobs.chip.placing import Placer
from visionmill._jobs.chip.regions import Region, regions_of
from visionmill._jobs.chip.settings import Cutting
from visionmill._runtime.arrays import Array
from visionmill._runtime.executors import Executor
from visionmill._runtime.randomness import derive_key
from visionmill._scenes.windows import Window


class Stopped(Exception):
    """The user asked to stop while windows were being chosen."""


@dataclass
class Choice:
    """missed: the rows of the objects that are in no chip, though they lie where chips may.

    outside: how many lie where no chip may. off_scene: the rows of those that miss the scene.
    """

    windows: dict[str, list[Window]] = field(default_factory=dict)  # by split
    negatives: int = 0
    blank: int = 0
    missed: list[int] = field(default_factory=list)
    outside: int = 0
    off_scene: list[int] = field(default_factory=list)


def _reach_into(area: Any, shapes: Array) -> Array:
    return np.asarray(shapely.intersects(area, shapes) & ~shapely.touches(area, shapes))


@dataclass
class Chooser:
    source: LabelledScene
    cutting: Cutting
    executor: Executor
    stop: threading.Event
    on_progress: OnProgress | None = None

    def choose(self) -> Choice:
        source, shapes, choice = self.source, self.source.objects.shapes, Choice()
        due, shown = np.zeros((2, len(source.objects)), bool)
        with source.scene:
            for region in regions_of(source.scene, source.split, source.aoi, self.cutting):
                due |= _reach_into(region.area, shapes)
                chips = self._of_region(region, choice)
                shown[[row for rows in chips.values() for row in rows]] = True
                choice.windows[region.split] = sorted(chips)
                choice.negatives += sum(not rows for rows in chips.values())
        choice.missed = np.flatnonzero(due & ~shown).tolist()
        outside = np.flatnonzero(~due & ~shown & (source.objects.areas > 0))
        is_on_scene = _reach_into(shapely.box(0, 0, *source.scene.size), shapes[outside])
        choice.outside, choice.off_scene = len(outside), outside[~is_on_scene].tolist()
        return choice

    def _of_region(self, region: Region, choice: Choice) -> dict[Window, list[int]]:
        cutting = self.cutting
        placer = Placer(self.source.scene.size, region, self.source.objects, cutting)
        is_sliding = cutting.windows == "sliding"
        windows = placer.sliding() if is_sliding else placer.around_objects()
        if is_sliding and cutting.negatives is None:
            return self._look(windows, choice)
        spare = set(filter(self._seems_negative, windows))
        looked = self._look((window for window in windows if window not in spare), choice)
        chips = {window: rows for window, rows in looked.items() if rows}
        wanted = round(len(chips) * (1 if cutting.negatives is None else cutting.negatives))
        if is_sliding:
            offers = iter(sorted(spare, key=lambda window: derive_key(cutting.seed, *window)))
        else:
            offers = filter(self._seems_negative, placer.anywhere(wanted))
        total = len(chips) + wanted
        while batch := set(itertools.islice(offers, total - len(chips))):
            chips |= self._look(batch - chips.keys(), choice)
        return chips

    def _seems_negative(self, window: Window) -> bool:
        return self.source.objects.seen(window, self.cutting.min_visible).is_negative

    def _look(self, windows: Iterable[Window], choice: Choice) -> dict[Window, list[int]]:
        """The windows that are fit to be chips, each with the rows of its labels."""
        in_order = sorted(windows, key=lambda window: (window.y, window.x))
        chips, on_progress = {}, self.on_progress or (lambda done, total: None)
        on_progress(0, len(in_order))
        verdict = functools.partial(_verdict, self.source, self.cutting.min_visible)
        with contextlib.closing(self.executor.map(verdict, in_order)) as verdicts:
            for done, (window, (is_blank, rows)) in enumerate(zip(in_order, verdicts, strict=True)):
                if self.stop.is_set():
                    raise Stopped
                on_progress(done + 1, len(in_order))
                choice.blank += is_blank
                if rows is not None:
                    chips[window] = rows
        return chips


def _verdict(
    source: LabelledScene, min_visible: float, window: Window
) -> tuple[bool, list[int] | None]:
    patch = source.scene.read(window)
    if patch.is_blank:
        return True, None
    seen = source.objects.seen(window, min_visible, patch.valid)
    # Too much of an object for background and too little for a label would teach neither.
    return False, seen.rows[seen.kept].tolist() if seen.kept.any() or seen.is_negative else None
