"""Samples with their pixels decoded: afresh, from memory, or from the disk cache."""

from __future__ import annotations

import functools

import numpy as np

from visionmill._augment.cpu import least_halvings
from visionmill._augment.recipe import Recipe
from visionmill._augment.sources import Halved
from visionmill._geometry.halving import halve
from visionmill._loading.collection import Collection
from visionmill._loading.disk_cache import DiskCache
from visionmill._loading.memory_cache import MemoryCache
from visionmill._loading.relabelling import Relabelling
from visionmill._loading.trace import Trace
from visionmill._model.instances import Instances
from visionmill._model.sample import Encoded, Sample, View
from visionmill._runtime.arrays import Array, Size, read_only
from visionmill._runtime.errors import InputError, RecipeError
from visionmill._runtime.storage import UNSETTLED

_TRIAL_DRAWS = 24
_SIZES_REMEMBERED = 4096
_ENTRY_BYTES, _SHAPE_BYTES = 2500, 500  # Python's objects around the arrays


class Fetcher:
    def __init__(
        self,
        collection: Collection,
        relabel: Relabelling,
        recipe: Recipe,
        cache: MemoryCache | DiskCache | None,
    ) -> None:
        self.collection = collection
        self.cache = cache
        self._relabel = relabel
        self._recipe = recipe
        self._ends = {op.until_epoch for op in recipe._all_ops if op.until_epoch is not None}
        self._levels: dict[tuple[Size, int], int] = {}

    def __call__(self, index: int, epoch: int, trace: Trace) -> Sample:
        trace.watch.switch("read")
        # Before the read, so that an edit during it shows as a change later.
        stamp, cache = self.collection.stamp(index), self.cache
        trace.stamps.append((index, stamp))
        if isinstance(cache, MemoryCache) and (held := cache.get(index, stamp)):
            return _for_one_use(held, trace)
        sample = self._relabel(self.collection.read(index), self.collection.part_of(index))
        pixels = sample._view.pixels
        if isinstance(pixels, np.ndarray):
            return sample
        if isinstance(cache, DiskCache):
            return self._through_disk(cache, sample, pixels, epoch, trace)
        image = trace.decode(pixels.decode)
        if cache and stamp is not None and UNSETTLED not in stamp:
            trace.watch.switch("decode")
            self._keep(index, stamp, sample, image, epoch)
        return _with_pixels(sample, image)

    def _keep(self, index: int, stamp: str, sample: Sample, image: Array, epoch: int) -> None:
        assert isinstance(self.cache, MemoryCache)
        level = self._level(_with_pixels(sample, image), epoch)
        if not self.cache.has_room(image.nbytes >> 2 * level):
            return
        held = _halved(image, level)
        again = functools.partial(self._decode_again, index, stamp, level, epoch)
        kept = _with_pixels(sample, Halved(held, level, sample.size, again) if level else held)
        self.cache.put(index, stamp, kept, held.nbytes + _bytes_of_labels(sample._view))

    def _decode_again(self, index: int, stamp: str, level: int, epoch: int) -> Array:
        assert isinstance(self.cache, MemoryCache)
        self.cache.forget(index)
        pixels = self.collection.read(index)._view.pixels
        if self.collection.stamp(index) != stamp or isinstance(pixels, np.ndarray):
            raise InputError("it changed while it was being read", kind="changed")
        return self._in_more_detail(pixels, level, epoch)

    def _through_disk(
        self, cache: DiskCache, sample: Sample, pixels: Encoded, epoch: int, trace: Trace
    ) -> Sample:
        wanted, name = self._level(sample, epoch), cache.name_of(pixels)
        if name and (found := cache.get(name, wanted)):
            held, level = found
            whole = functools.partial(self._in_more_detail, pixels, level, epoch)
            kept = _with_pixels(sample, Halved(held, level, sample.size, whole) if level else held)
            return _for_one_use(kept, trace)
        image = trace.decode(pixels.decode)
        if name:
            trace.watch.switch("decode")
            level = wanted if _halves_exactly(image) else 0
            cache.put(name, level, _halved(image, level))
        return _with_pixels(sample, image)

    def _in_more_detail(self, pixels: Encoded, level: int, epoch: int) -> Array:
        """A draw needs more detail than the trials did, so more is kept from now on."""
        case = self._case(pixels.size, epoch)
        self._levels[case] = min(self._levels.get(case, level), level - 1)
        return pixels.decode()

    def _level(self, sample: Sample, epoch: int) -> int:
        """How often a picture of this size is halved by each of some trial draws."""
        pixels, case = sample._view.pixels, self._case(sample.size, epoch)
        if isinstance(pixels, np.ndarray) and not _halves_exactly(pixels):
            return 0
        if (level := self._levels.get(case)) is not None:
            return level
        counts = []
        for seed in range(_TRIAL_DRAWS):
            try:
                plan = self._recipe.plan(sample, seed=seed, epoch=epoch, partners=[sample])
            except RecipeError:  # a draw that is only tried must not fail the sample
                continue
            if (count := least_halvings(plan._track(None))) is not None:
                counts.append(count)
            if count == 0:
                break
        if len(self._levels) >= _SIZES_REMEMBERED:
            self._levels.clear()
        level = self._levels[case] = min(counts, default=0)
        return level

    def _case(self, size: Size, epoch: int) -> tuple[Size, int]:
        """Trials hold for a size of picture until the next op's `until_epoch`."""
        return size, sum(epoch >= end for end in self._ends)


def _halves_exactly(image: Array) -> bool:
    """The last bit of a mean of floats depends on where a pixel falls in OpenCV's vectors."""
    return image.dtype.kind == "u"


def _halved(image: Array, level: int) -> Array:
    for _ in range(level):
        image = halve(image)
    return read_only(image)


def _with_pixels(sample: Sample, pixels: Array | Encoded) -> Sample:
    ((name, view),) = sample.views.items()
    changed = view._with(pixels=pixels)
    return Sample(sample.key, {name: changed}, labels=sample.labels, attributes=sample.attributes)


def _for_one_use(held: Sample, trace: Trace) -> Sample:
    """A view keeps whatever it decodes, and the cache must not grow unnoticed."""
    pixels = held._view.pixels
    if not isinstance(pixels, Halved):
        return held
    counted = functools.partial(trace.decode, pixels.decode)
    return _with_pixels(held, pixels._replace(decode=counted))


def _bytes_of_labels(view: View) -> int:
    table: Instances = view.instances
    shapes = [ring for shape in table.polygons or () if shape for ring in shape.rings]
    shapes += [shape.counts for shape in table.masks or () if shape]
    columns = [*table._columns().values(), *table.attributes.values(), view.semantic, view.depth]
    arrays = [each for each in (*columns, *shapes) if isinstance(each, np.ndarray)]
    return _ENTRY_BYTES + _SHAPE_BYTES * len(shapes) + sum(each.nbytes for each in arrays)
