"""Writing a YOLO dataset that a trainer can use from any working directory."""

from __future__ import annotations

import math
import posixpath
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from visionmill._codecs.text import encode_yaml
from visionmill._formats.base import TRAIN, NamePattern, Task, Written
from visionmill._formats.splits import SPLITS
from visionmill._formats.yolo.paths import join, trainers_label_folder
from visionmill._formats.yolo.row_kind import RowKind
from visionmill._geometry.rings import rectangle, signed_area
from visionmill._model.instances import Instances
from visionmill._model.shapes import Polygon
from visionmill._runtime.arrays import Array, Size
from visionmill._runtime.storage import Storage

_HEADER = "# Written by visionmill, and again on every run.\n"
_NO_VALIDATION = (
    "# The source has no validation split. Trainers need one: val lists the originals.\n"
)
# Without flags, trainers take only a negative place as absent, and refuse one below -0.01.
_ABSENT = -0.001


class YoloWriter:
    dataset_files: tuple[str, ...] = ("data.yaml", *(f"{split}.txt" for split in SPLITS))

    def __init__(self, names: list[str] | None, kind: RowKind, task: Task | None) -> None:
        self._names = names
        self._kind = kind
        self._task = task
        self._label_folders: dict[str, str] = {}

    def patterns(self, key: str) -> tuple[NamePattern, ...]:
        path, _, extension = key.rpartition(".")
        folder, _, stem = path.rpartition("/")
        if folder not in self._label_folders:
            self._label_folders[folder] = join(trainers_label_folder(folder), "")
        return (self._label_folders[folder] + stem, ".txt"), (path, f".{extension}")

    def encode(self, instances: Instances, size: Size, picture: bytes) -> tuple[bytes, ...]:
        width, height = size
        lines = []
        rows = zip(instances.classes.tolist(), instances.boxes.tolist(), strict=True)
        for row, (index, (left, top, right, bottom)) in enumerate(rows):
            outline = self._outline(instances, row)
            if outline is None:
                x, y = (left + right) / 2 / width, (top + bottom) / 2 / height
                values = [x, y, (right - left) / width, (bottom - top) / height]
            else:
                values = (outline.astype(np.float64) / size).ravel().tolist()
            if instances.keypoints is not None and self._kind.keypoint_shape:
                points = instances.keypoints[row] / (width, height, 1)
                if self._kind.keypoint_shape[1] == 2:
                    points[points[:, 2] == 0] = _ABSENT
                values += points[:, : self._kind.keypoint_shape[1]].ravel().tolist()
            lines.append(f"{index}{' %.6f' * len(values) % tuple(values)}\n")
        return "".join(lines).encode(), picture

    def finalise(self, written: Iterable[Written], splits: Collection[str]) -> Mapping[str, bytes]:
        by_folder: dict[str, list[Written]] = {}
        class_count = 1
        for source in written:
            by_folder.setdefault(source.patterns[-1][0].rpartition("/")[0], []).append(source)
            class_count = max(class_count, source.class_count)
        config: dict[str, Any] = {}
        files: dict[str, bytes] = {}
        header = _HEADER
        for split in SPLITS:
            members = split
            if split == "val" and split not in splits and not _folders_of(split, by_folder):
                members, header = TRAIN, header + _NO_VALIDATION
            if not (folders := _folders_of(members, by_folder)):
                continue
            roots = _exact_roots(folders, members, split == TRAIN, by_folder)
            if roots is None:
                files[f"{split}.txt"] = _picture_list(members, split == TRAIN, by_folder)
            roots = [root or "." for root in roots or [f"{split}.txt"]]
            config[split] = roots[0] if len(roots) == 1 else roots
        names = self._names or [str(index) for index in range(class_count)]
        config["nc"] = len(names)
        if (shape := self._kind.keypoint_shape) and self._task != "detect":
            config["kpt_shape"] = list(shape)
            if self._kind.keypoint_pairs is not None:
                swaps = {a: b for pair in self._kind.keypoint_pairs for a, b in (pair, pair[::-1])}
                config["flip_idx"] = [swaps.get(at, at) for at in range(shape[0])]
        text = header + encode_yaml(config | {"names": names})
        return {"data.yaml": text.encode(), **files}

    def made(self, storage: Storage) -> bool:
        header = _HEADER.encode()
        return (
            bool(storage.stamp("data.yaml")) and storage.read("data.yaml", 0, len(header)) == header
        )

    def _outline(self, instances: Instances, row: int) -> Array | None:
        oriented = instances.oriented_boxes
        if oriented is not None and not math.isnan(oriented[row, 0, 0]):
            return np.asarray(oriented[row])
        polygon = instances.polygons[row] if instances.polygons else None
        if polygon is None and self._task in ("segment", "obb"):
            return np.array(rectangle(*instances.boxes[row].tolist()))
        return None if polygon is None else _one_ring(polygon)


def _one_ring(polygon: Polygon) -> Array:
    """A row holds one ring, so parts and holes are joined by seams that have no width."""
    ring, *others = polygon.rings
    if not others:
        return ring
    turn = signed_area(ring.tolist()) > 0
    is_outer = [at == 0 for part in polygon.parts for at in range(len(part))][1:]
    for other, outer in zip(others, is_outer, strict=True):
        if ((signed_area(other.tolist()) > 0) == turn) != outer:
            other = other[::-1]
        there = _nearest(other, ring[_nearest(ring, other.mean(axis=0))])
        here = _nearest(ring, other[there])
        ring = np.concatenate([ring[: here + 1], other[there:], other[: there + 1], ring[here:]])
    return ring


def _nearest(ring: Array, point: Array) -> int:
    return int(np.hypot(*(ring - point).T).argmin())


def _folders_of(split: str, by_folder: dict[str, list[Written]]) -> list[str]:
    return sorted(f for f, sources in by_folder.items() if any(split in s.splits for s in sources))


def _exact_roots(
    folders: list[str], split: str, with_variants: bool, by_folder: dict[str, list[Written]]
) -> list[str] | None:
    """Folders that hold the split and nothing else, at any depth; None if it takes a list."""
    mixed = [
        folder
        for folder, sources in by_folder.items()
        if any(split not in s.splits or (len(s.tags) > 1 and not with_variants) for s in sources)
    ]
    spoilt = {above for folder in mixed for above in _with_parents(folder)}
    common = posixpath.commonpath(folders)
    if common not in spoilt:
        return [common]
    if spoilt.intersection(folders):
        return None
    known = set(folders)
    return [folder for folder in folders if known.isdisjoint(_with_parents(folder)[:-1])]


def _with_parents(folder: str) -> list[str]:
    parts = folder.split("/") if folder else []
    return ["/".join(parts[:depth]) for depth in range(len(parts) + 1)]


def _picture_list(split: str, with_variants: bool, by_folder: dict[str, list[Written]]) -> bytes:
    lines = sorted(
        f"./{source.patterns[-1][0]}{tag}{source.patterns[-1][1]}\n"
        for sources in by_folder.values()
        for source in sources
        if split in source.splits
        for tag in (source.tags if with_variants else source.tags[:1])
    )
    return "".join(lines).encode(errors="surrogateescape")
