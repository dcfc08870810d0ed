"""Writing LabelMe's JSON."""

from __future__ import annotations

import base64
import posixpath
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from visionmill._codecs.documents import encode_json
from visionmill._formats.annotation import LINE_TYPES
from visionmill._formats.base import Entry
from visionmill._formats.common.drawn import GROUP, Groups, ellipse_of, strokes
from visionmill._formats.common.mask_pictures import encode_png, patch_of
from visionmill._formats.labelme.reader import NOT_CLASSES, PICTURE_KEYS, SHAPE_KEYS
from visionmill._formats.writing import Output, Row, Target, Writer, Written, rounded, rows_of
from visionmill._formats.writing.fitting import Holds
from visionmill._runtime.storage import Content, Storage

_CLASS_LIST = "labels.txt"
_VERSION = "5.4.0"
_Figure = tuple[str, Sequence[Sequence[float]], str | None]  # type, points and mask


class LabelMeWriter(Writer):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        kinds = ["boxes", "polygons", "parts", "masks", "labels", "scores", "track_ids"]
        kinds += ["lines"] * ("lines" in target.catalogue.kinds)
        # Only the newest LabelMe opens oriented rectangles, so a conversion makes polygons.
        kinds += ["oriented_boxes"] * target.as_it_came
        self.holds = Holds(kinds, None, None)

    def _usual_files(self, stem: str, extension: str, entry: Entry) -> tuple[str, ...]:
        return f"{entry.splits[0]}/{stem}.{extension}", f"{entry.splits[0]}/{stem}.json"

    @property
    def dataset_files(self) -> Collection[str]:
        return [_CLASS_LIST]

    def finalise(self, written: Sequence[Written], output: Storage) -> Mapping[str, Content]:
        names = (*NOT_CLASSES, *self.target.catalogue.names)
        text = "".join(" ".join(name.splitlines()) + "\n" for name in names)
        return {_CLASS_LIST: text.encode(errors="replace")}

    def encode(self, output: Output) -> tuple[bytes, ...]:
        labelled, rows = output.labelled, rows_of(output.labelled.instances)
        groups, folder = Groups(rows), posixpath.dirname(output.label_keys[0])
        record = {
            "version": _VERSION,
            "flags": {self.target.catalogue.names[index]: True for index in labelled.labels},
            "shapes": [shape for row in rows for shape in self._shapes(row, groups)],
            "imagePath": posixpath.relpath(f"/{output.picture_key}", f"/{folder}"),
            "imageData": None,
            "imageHeight": labelled.size[1],
            "imageWidth": labelled.size[0],
        }
        record |= {k: v for k, v in labelled.attributes.items() if k not in PICTURE_KEYS}
        return (encode_json(record) + b"\n",)

    def _shapes(self, row: Row, groups: Groups) -> Iterator[dict[str, Any]]:
        figures, is_line = _figures(row), row.attributes.get("shape_type") in LINE_TYPES
        group = groups.of(row, len(figures) > 1 and not is_line, may_share=is_line)
        attributes = row.attributes | {"score": row.score, "track_id": row.track}
        flags = {name: value for name, value in attributes.items() if type(value) is bool}
        others = {
            name: value
            for name, value in attributes.items()
            if value is not None and name not in (*flags, *SHAPE_KEYS, "area", "iscrowd")
        }
        for kind, points, mask in figures:
            yield {
                "label": self.target.catalogue.names[row.class_index],
                "points": [[rounded(x), rounded(y)] for x, y in points],
                GROUP: group,
                "description": "",
                "shape_type": kind,
                "flags": flags,
                "mask": mask,
            } | others


def _figures(row: Row) -> list[_Figure]:
    if (kind := row.attributes.get("shape_type")) in LINE_TYPES:
        return [(kind, points, None) for points in strokes(row, kind.startswith("line"))]
    if (ellipse := ellipse_of(row)) and abs(ellipse[2] - ellipse[3]) < 0.01:
        x, y, radius = ellipse[:3]
        return [("circle", [(x, y), (x + radius, y)], None)]
    if row.polygon:
        return [("polygon", ring.tolist(), None) for ring in row.polygon.rings]
    if row.mask:
        patch, left, top = patch_of(row.mask)
        last = left + patch.shape[1] - 1, top + patch.shape[0] - 1  # the second corner is inclusive
        return [("mask", [(left, top), last], base64.b64encode(encode_png(patch)).decode())]
    if row.corners:
        return [("oriented_rectangle", row.corners, None)]
    return [("rectangle", [row.box[:2], row.box[2:]], None)]
