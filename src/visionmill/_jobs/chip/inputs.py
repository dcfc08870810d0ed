"""Opening the scenes, each with its objects and its area of interest."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import shapely

from visionmill._codecs.pictures import EncodedPicture, file_type_of_name
from visionmill._formats.base import TRAIN, Entry, Reader, ReadOptions
from visionmill._formats.dataset import open_reader, require_pictures
from visionmill._formats.registry import read_source
from visionmill._formats.source import Source, open_source
from visionmill._formats.yolo.format import FORMAT as YOLO
from visionmill._jobs.chip.objects import Objects
from visionmill._jobs.chip.pairing import Pair, is_vector
from visionmill._jobs.chip.pixel_labels import load, objects_of, picture_content
from visionmill._jobs.placement import check_apart
from visionmill._runtime.errors import InputError, Problem, UsageError, warning
from visionmill._runtime.storage import Storage, fold_name, is_within, open_storage
from visionmill._scenes.files import File
from visionmill._scenes.opening import open_scene
from visionmill._scenes.picture import PictureScene
from visionmill._scenes.raster import without_resolution
from visionmill._scenes.scene import Scene
from visionmill._scenes.vectors import read_vectors

_STEPS_ALONG_AN_AREA = 64  # a long straight edge is a curve in another CRS


@dataclass(frozen=True, eq=False)
class LabelledScene:
    name: str  # its chips' names start with it
    split: str
    scene: Scene
    objects: Objects
    aoi: Any  # a shapely geometry in its pixels, or None for all of it
    other_names: tuple[str, ...] = ()  # those it has in a run with namesakes, and in one without


@dataclass
class Opener:
    """A scene that cannot be used is left out, with an error among `problems`."""

    bands: Sequence[int] | None
    gsd: float | None
    labels_crs: str | None
    class_property: str | None
    layer: str | None
    buffer: float | None
    options: ReadOptions
    problems: list[Problem]
    datasets: list[Reader] = field(default_factory=list)
    declared_classes: list[str] = field(default_factory=list)

    def open_all(self, pairs: Sequence[Pair]) -> list[LabelledScene]:
        has_labels = any(pair.labels or pair.is_dataset for pair in pairs)
        if not has_labels:
            cause = "no labels were given or found by its name, so the chips have none"
            self.problems.append(warning("no-labels", pairs[0].path, cause))
        sources = []
        for pair in pairs:
            for opening in self._openings(pair, has_labels):
                try:
                    sources.append(opening())
                except InputError as error:
                    self.problems.append(error.problem)
        return _named_apart(sources)

    def _openings(self, pair: Pair, needs_labels: bool) -> Iterator[Callable[[], LabelledScene]]:
        if not pair.is_dataset:
            yield partial(self._scene, pair, needs_labels)
            return
        reader = open_reader(pair.path, self.options)
        require_pictures(reader)
        self.datasets.append(reader)
        self.problems += reader.problems
        self.declared_classes += reader.class_names()
        yield from (partial(self._picture, pair, reader, entry) for entry in reader.entries)

    def _scene(self, pair: Pair, needs_labels: bool) -> LabelledScene:
        scene, objects = open_scene(pair.path, self.bands, self.gsd), Objects.none()
        if pair.labels:
            in_map = is_vector(File.at(pair.labels))
            objects = (self._vectors if in_map else self._in_dataset)(pair.labels, scene)
        elif needs_labels:
            cause = (
                "it has no labels, unlike other scenes; if it holds no objects, give it a GeoJSON "
                "with no features"
            )
            raise InputError(cause, file=scene.address, kind="missing-label")
        split, stem = pair.split or TRAIN, File.at(pair.path).stem
        return LabelledScene(stem, split, scene, objects, self._aoi(pair, scene))

    def _picture(self, pair: Pair, reader: Reader, entry: Entry) -> LabelledScene:
        address, scene = reader.storage.address(entry.key), None
        if file_type_of_name(entry.key) == "tiff" and open_storage(address).kind() == "file":
            scene = open_scene(address, self.bands, self.gsd)
        elif self.gsd:
            raise without_resolution(address)
        loaded = load(reader, entry, scene)
        if scene is None:
            assert isinstance(loaded.picture, EncodedPicture)
            content, stamp = partial(picture_content, reader, entry), partial(reader.stamp, entry)
            scene = PictureScene(loaded.picture, content, stamp, self.bands)
        objects = objects_of(reader, entry, loaded, scene, self.problems)
        stem, split = entry.key.rpartition("/")[2].rpartition(".")[0], pair.split or entry.splits[0]
        return LabelledScene(stem, split, scene, objects, self._aoi(pair, scene))

    def _vectors(self, path: str, scene: Scene) -> Objects:
        vectors = read_vectors(
            path,
            crs=self.labels_crs,
            class_property=self.class_property,
            layer=self.layer,
            scored=False,
        ).in_pixels(scene, self.buffer)
        self.problems += vectors.problems
        if len(flat := vectors.numbers[shapely.area(vectors.shapes) == 0]):
            cause = f"{len(flat):,} shapes have no area, first feature {flat[0]}; left out"
            self.problems.append(warning("empty-shape", vectors.file, cause))
        every = np.ones(len(vectors), bool)
        return Objects(vectors.file, vectors.shapes, vectors.names, vectors.numbers, every, ~every)

    def _in_dataset(self, path: str, scene: Scene) -> Objects:
        file = File.at(scene.address)
        labels = File.at(path)
        is_beside = labels.folder.location() == file.folder.location()
        images = self.options.images or (None if is_beside else file.folder.address())
        options = replace(self.options, images=images)
        source = open_source(path, options)
        if labels.extension == "txt" and options.format in (None, "yolo") and YOLO.find(source):
            # YOLO is read by the folder, where its list of classes lies too.
            source = Source(labels.folder, None, replace(options, format="yolo"))
        reader = read_source(source)
        place = file.folder.location(file.name)
        for entry in reader.entries:
            files = [*map(reader.storage.location, entry.files)]
            if files[0] == place and labels.folder.location(labels.name) in files[1:]:
                self.declared_classes += reader.class_names()
                return objects_of(reader, entry, load(reader, entry, scene), scene, self.problems)
        for problem in (problem for problem in reader.problems if problem.severity == "error"):
            raise InputError._of(problem)
        cause = f"these {reader.format} labels have no picture named '{file.name}'"
        raise InputError(cause, file=path, kind="labels-miss-scene")

    def _aoi(self, pair: Pair, scene: Scene) -> Any:
        if pair.aoi is None:
            return None
        areas = read_vectors(pair.aoi, crs=self.labels_crs, classed=False)
        if not len(areas) or (shapely.get_dimensions(areas.shapes) < 2).any():
            cause = "an area of interest must be one or more polygons"
            raise InputError(cause, file=areas.file, kind="broken-label")
        steps = np.maximum(shapely.length(areas.shapes) / _STEPS_ALONG_AN_AREA, 1e-9)
        areas = replace(areas, shapes=shapely.segmentize(areas.shapes, steps))
        return shapely.union_all(areas.in_pixels(scene).shapes)


def check_placement(
    sources: Sequence[LabelledScene], datasets: Sequence[Reader], output: Storage
) -> None:
    """Refuse an output that holds its own input."""
    for reader in datasets:
        check_apart(reader, output)
    for source in sources:
        address = source.scene.address
        place = open_storage(address).location()
        if is_within(place, output.location()):
            cause = f"the scene '{address}' lies in the output; choose a folder of its own"
            raise UsageError(cause, file=output.address(), kind="output-in-source")


def _after_its_folder(source: LabelledScene) -> str:
    return "_".join([*re.split(r"[\\/]", source.scene.address)[-2:-1], source.name])


def _named_apart(sources: list[LabelledScene]) -> list[LabelledScene]:
    """Namesakes in one split get their folder's name in front, and then a number."""
    counts = Counter((source.split, fold_name(source.name)) for source in sources)
    taken: set[tuple[str, str]] = set()
    named = []
    for source in sources:
        name = source.name
        if counts[source.split, fold_name(name)] > 1:
            name = _after_its_folder(source)
        own, number = name.lstrip("."), 1
        while (source.split, fold_name(own)) in taken:
            own = f"{name}-{(number := number + 1)}"
        taken.add((source.split, fold_name(own)))
        named.append(
            replace(source, name=own, other_names=(source.name, _after_its_folder(source)))
        )
    return named
