"""A dataset with a model's findings in place of its labels, written as `convert` writes one."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

from visionmill._codecs.pictures import AbsentPicture, EncodedPicture
from visionmill._formats.base import Catalogue, Entry, Loaded, Reader
from visionmill._jobs.output.making import Maker, Outcome, Work
from visionmill._jobs.readers import NamedByCatalogue
from visionmill._learn.ahead import ahead
from visionmill._learn.detectors.base import Detector, Prepared, Thresholds
from visionmill._model.instances import Instances
from visionmill._model.sample import MAIN_VIEW, Sample, View
from visionmill._runtime.arrays import Array
from visionmill._runtime.errors import InputError
from visionmill._runtime.executors import Executor

# What is wrong with these concerns labels, which a prediction does not use.
_OF_LABELS = ("missing-label", "orphan-label", "split-overlap")


class Predicted(NamedByCatalogue):
    """A `Reader`, and the `Executor` that lets the model see its pictures in batches."""

    def __init__(
        self,
        source: Reader,
        entries: Sequence[Entry],
        detector: Detector,
        thresholds: Thresholds,
        batch_size: int,
    ) -> None:
        self._source, self._detector, self._thresholds = source, detector, thresholds
        self._batch_size = batch_size
        self.entries, self.catalogue = entries, catalogue_of(detector, source.catalogue)
        self.format, self.storage, self.folders = source.format, source.storage, source.folders
        self.problems = [problem for problem in source.problems if problem.kind not in _OF_LABELS]
        self.doubt: str | None = None
        self.has_pictures = True
        self.settings: Any = source.settings, detector.identity, thresholds
        self._ready: dict[str, tuple[list[bytes], Loaded]] = {}

    def stamp(self, entry: Entry) -> str:
        return self._source.stamp(entry)

    def read(self, entry: Entry) -> list[bytes]:
        ready = self._ready.get(entry.key)
        return ready[0] if ready else self._source.read(entry)

    def parse(self, entry: Entry, contents: list[bytes]) -> Loaded:
        if (ready := self._ready.get(entry.key)) and ready[0] is contents:
            return ready[1]
        loaded, pixels = self._opened(entry, contents)
        return _with_objects(loaded, self._detector([pixels], self._thresholds)[0])

    def map(self, work: Callable[[Any], Any], items: Iterable[Any]) -> Generator[Any, None, None]:
        if not isinstance(work, Maker):
            yield from map(work, items)
            return
        with contextlib.closing(ahead(self._batches(iter(items)))) as batches:
            for works, opened, prepared in batches:
                results = self._detector.detect(prepared, self._thresholds)
                self._ready = {
                    key: (contents, _with_objects(loaded, found))
                    for (key, contents, loaded), found in zip(opened, results, strict=True)
                }
                yield from map(work, works)
        self._ready = {}

    def _batches(
        self, works: Iterator[Work]
    ) -> Iterator[tuple[list[Work], list[tuple[str, list[bytes], Loaded]], Prepared]]:
        while batch := list(itertools.islice(works, self._batch_size)):
            opened, pictures = [], []
            for entry in (work.entry for work in batch):
                with contextlib.suppress(InputError):  # it is reported when its turn comes
                    contents = self._source.read(entry)
                    loaded, pixels = self._opened(entry, contents)
                    opened.append((entry.key, contents, loaded))
                    pictures.append(pixels)
            yield batch, opened, self._detector.prepare(pictures)

    def _opened(self, entry: Entry, contents: list[bytes]) -> tuple[Loaded, Array]:
        file = self.storage.address(entry.key)
        picture: EncodedPicture | AbsentPicture
        try:
            known, picture, *_ = self._source.parse(entry, contents)
            attributes = {k: v for k, v in known.attributes.items() if k == "id"}
        except InputError:
            if not contents[0]:
                raise
            picture, attributes = EncodedPicture(contents[0], file), {}  # only its labels are bad
        pixels = picture.decode()
        if self._detector.bands == 1 and (pixels == pixels[:, :, :1]).all():
            pixels = pixels[:, :, :1]
        self._detector.require_bands(pixels.shape[2], file)
        sample = Sample(entry.key, {MAIN_VIEW: View(picture)}, attributes=attributes)
        return Loaded(sample, picture, []), pixels


class InBatches:
    """An `Executor` for a cluster. Batches are those of one machine, so the numbers are too."""

    is_cluster = True

    def __init__(self, cluster: Executor, size: int) -> None:
        self._cluster, self._size = cluster, size

    def map(self, work: Callable[[Any], Any], items: Iterable[Any]) -> Generator[Any, None, None]:
        if not isinstance(work, Maker):
            yield from self._cluster.map(work, items)
            return
        rest = iter(items)
        batches = iter(lambda: list(itertools.islice(rest, self._size)), [])
        with contextlib.closing(self._cluster.map(functools.partial(_made, work), batches)) as done:
            for outcomes in done:
                yield from outcomes


def _made(maker: Maker, batch: list[Work]) -> list[Outcome]:
    assert isinstance(maker.reader, Predicted)
    return list(maker.reader.map(maker, batch))


def _with_objects(loaded: Loaded, found: Instances) -> Loaded:
    views = {MAIN_VIEW: View(loaded.picture, found)}
    return loaded._replace(
        sample=Sample(loaded.sample.key, views, attributes=loaded.sample.attributes)
    )


def catalogue_of(detector: Detector, source: Catalogue) -> Catalogue:
    """A class keeps the id that the source has for it, so that other tools can join the two."""
    ids = detector.class_ids
    if source.ids and (known := dict(zip(source.names, source.ids, strict=True))):
        fresh = itertools.count(max(source.ids) + 1)
        ids = [known[name] if name in known else next(fresh) for name in detector.classes]
    elif 0 in ids:
        return Catalogue(detector.classes, kinds=detector.kinds)
    return Catalogue(detector.classes, ids, kinds=detector.kinds)
