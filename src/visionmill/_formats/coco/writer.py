"""Writing COCO annotation files and lists of results."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from visionmill._codecs.documents import encode_json
from visionmill._formats.base import Entry
from visionmill._formats.coco.document import id_of_stem
from visionmill._formats.coco.rle import encode_runs
from visionmill._formats.writing import (
    CollectingWriter,
    Output,
    Parts,
    Row,
    rounded,
    rows_of,
    usual_point_names,
)
from visionmill._formats.writing.fitting import Holds
from visionmill._model.instances import Instances
from visionmill._runtime.lazy import lazy

_SHAPES = ("boxes", "polygons", "parts", "masks", "keypoints", "track_ids", "scores")
# Others go under `attributes`, where CVAT and Datumaro keep them.
_BESIDE_THE_BOX = ("id", "area", "iscrowd", "ignore")
_PIECE_BYTES = 1 << 20


class CocoWriter(CollectingWriter):
    """A part is a line of ids, then lines without them for the picture and each object."""

    holds = Holds((*_SHAPES, "crowds", "labels"), None, None, ids=True)

    def _usual_files(self, stem: str, extension: str, entry: Entry) -> tuple[str, ...]:
        split = entry.splits[0]
        return f"images/{split}/{stem}.{extension}", f"annotations/instances_{split}.json"

    @property
    def class_ids(self) -> Sequence[int]:
        catalogue = self.target.catalogue
        return catalogue.ids or range(1, len(catalogue.names) + 1)

    def encode(self, output: Output) -> tuple[bytes, ...]:
        labelled = output.labelled
        width, height = labelled.size
        image = {"file_name": output.picture_name, "width": width, "height": height}
        image |= {name: value for name, value in labelled.attributes.items() if name not in image}
        records = self._records(labelled.instances)
        records += [{"category_id": self.class_ids[index]} for index in labelled.labels]
        ids = [each.pop("id", None) for each in (image, *records)]
        ids = [id if isinstance(id, (int, str)) else None for id in ids]
        return (b"\n".join(map(encode_json, (ids, image, *records))),)

    def _records(self, instances: Instances) -> list[dict[str, Any]]:
        boxes = instances.boxes.astype(np.float64).round(3)
        boxes[:, 2:] -= boxes[:, :2]
        areas, ids = (boxes[:, 2] * boxes[:, 3]).round(3).tolist(), self.class_ids
        records = [
            {"category_id": ids[index], "bbox": box, "area": area, "iscrowd": 0, "segmentation": []}
            for index, box, area in zip(
                instances.classes.tolist(), boxes.round(3).tolist(), areas, strict=True
            )
        ]
        if instances.attributes or len(instances._columns()) > 2 or self._has_keypoints:
            for record, row in zip(records, rows_of(instances), strict=True):
                self._complete(record, row)
        return records

    def _complete(self, record: dict[str, Any], row: Row) -> None:
        if shape := row.polygon or row.mask:
            record["area"] = rounded(shape.area)
        attributes = row.attributes
        record |= {name: attributes.pop(name) for name in _BESIDE_THE_BOX if name in attributes}
        if row.polygon:
            rings = (ring.astype(np.float64).round(3) for ring in row.polygon.rings)
            record["segmentation"] = [ring.ravel().tolist() for ring in rings]
        elif row.mask:
            runs = row.mask.counts.tolist()  # COCO's own files compress all but the crowds
            counts = runs if record["iscrowd"] else encode_runs(runs)
            record["segmentation"] = {"size": row.mask.size[::-1], "counts": counts}
        if count := self._keypoint_count(row):
            points = (row.keypoints or [[0, 0, 0]] * count)[:count]
            record["keypoints"] = [rounded(value) for point in points for value in point]
            record["num_keypoints"] = sum(seen > 0 for _, _, seen in points)
        extras = {"score": row.score, "track_id": row.track, "attributes": attributes or None}
        record |= {name: value for name, value in extras.items() if value is not None}

    @property
    def _has_keypoints(self) -> bool:
        return "keypoints" in self.target.catalogue.kinds

    def _keypoint_count(self, row: Row) -> int:
        if not self._has_keypoints:
            return 0
        own = len(self._categories[row.class_index].get("keypoints") or ())
        used = max((at for at, (*_, seen) in enumerate(row.keypoints or (), 1) if seen), default=0)
        return own if own >= used else len(row.keypoints or ())

    @lazy
    def _categories(self) -> list[dict[str, Any]]:
        catalogue = self.target.catalogue
        details = catalogue.details or [{}] * len(catalogue.names)
        usual: dict[str, Any] = {"supercategory": ""}
        is_unnamed = "keypoints" in catalogue.kinds and not any("keypoints" in d for d in details)
        if catalogue.keypoint_shape and is_unnamed:
            usual |= {"keypoints": usual_point_names(catalogue), "skeleton": []}
        classes = zip(self.class_ids, catalogue.names, details, strict=True)
        return [{"id": id, "name": name, **usual, **more} for id, name, more in classes]

    def _join(self, document: str, parts: Parts) -> Iterator[bytes]:
        image_ids, object_ids, images = _read_heads(parts)
        # Some releases of pycocotools need `info` in order to load results.
        top = {"info": {}, "licenses": [], **self.target.catalogue.facts}
        yield encode_json(top | {"categories": self._categories})[:-1] + b',\n"images":'
        yield from _as_list(
            b'{"id":%b,%b' % (id, image[1:]) for id, image in zip(image_ids, images, strict=True)
        )
        yield b',\n"annotations":'
        yield from _as_list(
            b'{"id":%b,"image_id":%b,%b' % (next(object_ids), image_id, record[1:])
            for image_id, part in zip(image_ids, parts, strict=True)
            for record in part.split(b"\n")[2:]
        )
        yield b"}\n"


class ResultsWriter(CocoWriter):
    """A picture without an id goes by its name, as a number if that is one."""

    holds = Holds(_SHAPES, ids=True)
    needs_size = False

    def _usual_files(self, stem: str, extension: str, entry: Entry) -> tuple[str, ...]:
        split = entry.splits[0]
        return f"images/{split}/{stem}.{extension}", f"results_{split}.json"

    @property
    def writes_pictures(self) -> bool:
        return False

    def encode(self, output: Output) -> tuple[bytes, ...]:
        by_name = id_of_stem(output.picture_name.rpartition(".")[0])
        start = {"image_id": output.labelled.attributes.get("id", by_name)}
        records = [
            start | {"score": 1.0} | each for each in self._records(output.labelled.instances)
        ]
        for record in records:
            del record["area"], record["iscrowd"]
            if not record["segmentation"]:
                del record["segmentation"]
        return (b"\n".join(map(encode_json, records)),)

    def _join(self, document: str, parts: Parts) -> Iterator[bytes]:
        return _as_list(record for part in parts for record in part.splitlines())


def _read_heads(parts: Parts) -> tuple[list[bytes], Iterator[bytes], list[bytes]]:
    image_ids, object_ids, images = [], [], []
    for part in parts:
        ids, image = part.split(b"\n", 2)[:2]
        own, *others = json.loads(ids)
        image_ids.append(own)
        object_ids += others
        images.append(image)
    return list(_unique(image_ids)), _unique(object_ids), images


def _unique(ids: list[Any]) -> Iterator[bytes]:
    """Each id as it was, unless it is missing or taken; those get numbers above all others."""
    fresh = itertools.count(1 + max((id for id in ids if isinstance(id, int)), default=0))
    free = set(ids) - {None}
    for id in ids:
        yield encode_json(id) if id in free else b"%d" % next(fresh)
        free.discard(id)


def _as_list(members: Iterable[bytes]) -> Iterator[bytes]:
    piece, separator = bytearray(b"["), b"\n"
    for member in members:
        piece += separator + member
        separator = b",\n"
        if len(piece) > _PIECE_BYTES:
            yield bytes(piece)
            piece.clear()
    yield bytes(piece + b"\n]")
