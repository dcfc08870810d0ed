"""The chosen windows as a dataset, so that every writer and the ledger can take them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import shapely

from visionmill._codecs.pictures import FILE_TYPES, EncodedPicture, encode_picture
from visionmill._formats.base import Catalogue, Entry, Loaded
from visionmill._jobs.chip.choosing import Choice
from visionmill._jobs.chip.inputs import LabelledScene
from visionmill._jobs.chip.objects import Seen, stencil
from visionmill._jobs.readers import NamedByCatalogue
from visionmill._model.instances import Instances
from visionmill._model.sample import MAIN_VIEW, Sample, View
from visionmill._model.shapes import Polygon
from visionmill._runtime.arrays import Array
from visionmill._runtime.digest import digest
from visionmill._runtime.errors import Problem
from visionmill._runtime.storage import Redirected, Storage, open_storage
from visionmill._scenes.statistics import Statistics
from visionmill._scenes.windows import Window

_JPEG_QUALITY = 95
_BLANKED_MARGIN = 1.0  # an object's edge blurs into the pixels beside it
_KEY = re.compile(r"[^/]*/(.*)_y\d+_x\d+\.\w+", re.DOTALL)


@dataclass(frozen=True)
class Rendering:
    """What decides a chip's pixels and labels, once its window is known."""

    size: int
    extension: str
    statistics: Statistics | None
    min_visible: float
    shapes: bool
    blank_fragments: bool
    class_indices: Mapping[str, int]


def scene_name(key: str) -> str | None:
    return found[1] if (found := _KEY.fullmatch(key)) else None


class ChipReader(NamedByCatalogue):
    """A `Reader`. Keys sort by scene and then row by row, which keeps GDAL's cache of use."""

    format = "chips"
    doubt: str | None = None
    has_pictures = True

    def __init__(
        self,
        chosen: Sequence[tuple[LabelledScene, Choice]],
        classes: Sequence[str],
        rendering: Rendering,
        problems: list[Problem],
    ) -> None:
        self._rendering, self.problems = rendering, problems
        self.settings: Any = self.format
        self.folders: list[str] = []
        self._chips: dict[str, tuple[LabelledScene, Window]] = {}
        self._stamps: dict[str, str] = {}
        kinds = set()
        for source, choice in chosen:
            scene, objects, digits = source.scene, source.objects, len(str(max(source.scene.size)))
            facts, stamp = ascii((rendering, scene.bands, scene.size)).encode(), scene.stamp()
            for split, windows in choice.windows.items():
                # Only the objects near a chip are in its stamp, so an edit costs only its own.
                labels = [[facts] for _ in windows]
                for at, row in zip(*objects.near_each(windows), strict=True):
                    labels[at].append(objects.digests[row])
                for window, own in zip(windows, labels, strict=True):
                    place = f"y{window.y:0{digits}}_x{window.x:0{digits}}.{rendering.extension}"
                    key = f"{split}/{source.name}_{place}"
                    self._chips[key], self._stamps[key] = (
                        (source, window),
                        f"{digest(*own)} {stamp}",
                    )
            if rendering.shapes:
                kinds |= {"oriented_boxes"} if objects.oriented.any() else set()
                kinds |= {"polygons"} if (objects.has_outline & ~objects.oriented).any() else set()
        self.entries = [Entry(k, (k.partition("/")[0],), (k,), True) for k in sorted(self._chips)]
        self.catalogue = Catalogue(classes, kinds=frozenset(kinds))
        self.storage: Storage = _OfScenes(self._chips, chosen[0][0].scene.address)

    def stamp(self, entry: Entry) -> str:
        return self._stamps[entry.key]

    def read(self, entry: Entry) -> list[bytes]:
        (source, window), how = self._chips[entry.key], self._rendering
        patch = source.scene.read(window)
        seen = source.objects.seen(window, how.min_visible, patch.valid)
        pixels = how.statistics.to_8_bits(patch) if how.statistics else patch.pixels
        if how.blank_fragments:
            _blank_fragments(pixels, seen, window)
        labels = [
            self._label(source, row, shape, window)
            for row, shape in zip(seen.rows[seen.kept], seen.shapes[seen.kept], strict=True)
        ]
        picture = encode_picture(pixels, FILE_TYPES[how.extension], _JPEG_QUALITY)
        return [picture, msgspec.msgpack.encode(labels)]

    def _label(self, source: LabelledScene, row: int, shape: Any, window: Window) -> list[Any]:
        objects, origin = source.objects, window[:2]

        def placed(points: Any) -> Any:
            return np.subtract(points, origin).round(3).tolist()

        parts = corners = None
        if self._rendering.shapes and objects.oriented[row]:
            corners = placed(_fit_along(objects.shapes[row], shape))
        elif self._rendering.shapes and objects.has_outline[row]:
            parts = [
                [placed(shapely.get_coordinates(ring)[:-1]) for ring in shapely.get_rings(part)]
                for part in shapely.get_parts(shape)
            ]
        box = [round(edge - start, 3) for edge, start in zip(shape.bounds, origin * 2, strict=True)]
        attributes = {
            name: each[row : row + 1].tolist()[0] for name, each in objects.attributes.items()
        }
        return [self._rendering.class_indices[objects.names[row]], box, parts, corners, attributes]

    def parse(self, entry: Entry, contents: list[bytes]) -> Loaded:
        picture = EncodedPicture(contents[0], self._chips[entry.key][0].scene.address)
        rows = msgspec.msgpack.decode(contents[1])
        classes, boxes, parts, corners, attributes = zip(*rows, strict=True) if rows else [()] * 5
        polygons = tuple(
            Polygon.join(Polygon(rings[0], rings[1:]) for rings in each) if each else None
            for each in parts
        )
        oriented = np.array([each or np.full((4, 2), np.nan) for each in corners])
        instances = Instances(
            boxes=np.array(boxes),
            classes=np.array(classes),
            polygons=polygons if any(parts) else None,
            oriented_boxes=oriented if any(corners) else None,
            attributes={
                name: np.fromiter((own[name] for own in attributes), object)
                for name in (attributes[0] if rows else ())
            },
        )
        return Loaded(Sample(entry.key, {MAIN_VIEW: View(picture, instances)}), picture, [])


def _blank_fragments(pixels: Array, seen: Seen, window: Window) -> None:
    if seen.kept.all():
        return
    blanked = np.zeros(pixels.shape[:2], bool)
    for shape in shapely.buffer(seen.shapes[~seen.kept], _BLANKED_MARGIN, join_style="mitre"):
        part, inside = stencil(shape, window)
        blanked[part] |= inside
    for shape in seen.shapes[seen.kept]:
        part, inside = stencil(shape, window)
        blanked[part] &= ~inside
    pixels[blanked] = 0


def _fit_along(whole: Any, piece: Any) -> Array:
    """An oriented box's corners; if it is cut, those of the piece's hull along the same axes."""
    corners = shapely.get_coordinates(whole)[:-1]
    if len(corners) != 4:  # its corners crossed
        return np.asarray(shapely.get_coordinates(shapely.oriented_envelope(piece))[:4])
    if piece.area >= whole.area * (1 - 1e-9):
        return np.asarray(corners)
    along = corners[1] - corners[0] + corners[2] - corners[3]
    across = corners[3] - corners[0] + corners[2] - corners[1]
    axes = np.array([along, across])
    points = shapely.get_coordinates(piece) @ np.linalg.inv(axes)
    (left, top), (right, bottom) = points.min(axis=0), points.max(axis=0)
    return np.asarray(np.array([[left, top], [right, top], [right, bottom], [left, bottom]]) @ axes)


class _OfScenes(Redirected):
    """So that a message about a chip names its scene."""

    def __init__(self, chips: Mapping[str, tuple[LabelledScene, Window]], first: str) -> None:
        self._chips, self._first = chips, first

    def _home(self, key: str) -> tuple[Storage, str]:
        address = self._chips[key][0].scene.address if key in self._chips else self._first
        return open_storage(address), ""
