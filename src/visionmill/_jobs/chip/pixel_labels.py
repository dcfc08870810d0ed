"""A scene's objects from one of the dataset formats."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import shapely

from visionmill._codecs.pictures import AbsentPicture
from visionmill._formats.annotation import LINE_TYPES
from visionmill._formats.base import Entry, Loaded, Reader
from visionmill._formats.writing.fitting import Labelled, as_variant
from visionmill._geometry.outlines import trace
from visionmill._jobs.chip.objects import Objects
from visionmill._model.shapes import Polygon
from visionmill._runtime.arrays import within_size_limit
from visionmill._runtime.errors import InputError, Problem, warning
from visionmill._scenes.picture import PictureScene
from visionmill._scenes.projection import transformed
from visionmill._scenes.scene import Scene


def load(reader: Reader, entry: Entry, scene: Scene | None = None) -> Loaded:
    """A scene too large to be a dataset's picture has its labels read as if it were absent."""
    if scene is not None and not within_size_limit(scene.stored_size):
        reader = copy.copy(reader)
        reader.has_pictures = False
    return reader.parse(entry, reader.read(entry))


def picture_content(reader: Reader, entry: Entry) -> bytes:
    return load(reader, entry).picture.content


def objects_of(
    reader: Reader, entry: Entry, loaded: Loaded, scene: Scene, problems: list[Problem]
) -> Objects:
    file, sample = reader.storage.address(entry.files[-1]), loaded.sample
    scale = np.divide(scene.size, _frame_of(loaded, scene, file))
    instances = as_variant(Labelled(b"", sample.size, sample.instances)).instances
    kinds = instances.attributes.get("shape_type", np.full(len(instances), "")).tolist()
    is_line = np.array([kind in LINE_TYPES for kind in kinds], bool)
    problems += loaded.problems
    for what, is_there in {
        "lines and points": is_line.any(),
        "keypoints": instances.keypoints is not None and not is_line.all(),
        "semantic masks": sample.semantic is not None,
    }.items():
        if is_there:
            problems.append(warning("not-in-chips", file, f"its {what} are not carried to chips"))
    instances = instances[~is_line]
    shapes: Any = shapely.box(*instances.boxes.astype(np.float64).T)
    has_outline, oriented = np.zeros((2, len(instances)), bool)
    for row in range(len(instances)):
        outline = instances.polygons[row] if instances.polygons else None
        if not outline and instances.masks and (mask := instances.masks[row]):
            outline = trace(mask)
        corners = None if instances.oriented_boxes is None else instances.oriented_boxes[row]
        if not outline and corners is not None and np.isfinite(corners).all():
            outline, oriented[row] = Polygon(corners), True
        if outline and (shape := _as_shapely(outline)).area:
            shapes[row], has_outline[row] = shape, True
    names = reader.class_names()
    return Objects(
        file,
        transformed(shapes, np.diag([*scale, 1])),
        [names[index] for index in instances.classes],
        np.flatnonzero(~is_line) + 1,
        has_outline,
        oriented & has_outline,
        {name: values for name, values in instances.attributes.items() if name != "shape_type"},
    )


def _frame_of(loaded: Loaded, scene: Scene, file: str) -> tuple[int, int]:
    """The size of the picture that the labels' coordinates are of."""
    picture = loaded.picture
    if isinstance(picture, AbsentPicture):
        if not picture.size_is_known:
            return (1, 1) if picture.size == (1, 1) else scene.stored_size
    elif picture.orientation != 1 and not isinstance(scene, PictureScene):
        cause = "a scene with an EXIF turn cannot take labels in pixels; save it upright"
        raise InputError(cause, file=scene.address, kind="turned-scene")
    if picture.size != scene.stored_size:
        cause = f"its labels are for a picture of {picture.size}, not {scene.stored_size}"
        raise InputError(cause, file=file, kind="size-mismatch")
    return picture.size


def _as_shapely(polygon: Polygon) -> Any:
    parts = [shapely.Polygon(outline, holes) for outline, *holes in polygon.parts]
    shape = parts[0] if len(parts) == 1 else shapely.MultiPolygon(parts)
    if shape.is_valid:
        return shape
    return shapely.make_valid(shape, method="structure", keep_collapsed=False)
