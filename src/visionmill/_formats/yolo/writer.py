"""Writing a YOLO dataset that a trainer can use from any working directory."""

from __future__ import annotations

import math
import posixpath
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from visionmill._codecs.text import encode_yaml
from visionmill._formats.base import TRAIN, Entry, Task
from visionmill._formats.splits import SPLITS
from visionmill._formats.writing import Output, Target, Writer, Written, name_pattern
from visionmill._formats.writing.fitting import Holds
from visionmill._formats.writing.seams import one_ring
from visionmill._formats.yolo.paths import join, picture_beside, trainers_label_folder
from visionmill._geometry.rings import rectangle
from visionmill._model.instances import Instances
from visionmill._runtime.arrays import Array
from visionmill._runtime.lazy import lazy
from visionmill._runtime.storage import Storage

_HEADER = "# Written by visionmill, and again on every run.\n"
_NO_VALIDATION = (
    "# The source has no validation split. Trainers need one: val lists the originals.\n"
)
# Without flags, trainers take only a negative place as absent, and refuse one below -0.01.
_ABSENT = -0.001
_HELD: dict[Task | None, tuple[str, ...]] = {
    None: ("polygons", "oriented_boxes"),
    "detect": (),
    "segment": ("polygons",),
    "obb": ("oriented_boxes",),
    "pose": (),
}


class YoloWriter(Writer):
    needs_size, writes_shares = False, True

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        catalogue = target.catalogue
        self._task = target.task or (None if target.as_it_came else _task_for(catalogue.kinds))
        is_pose = self._task in (None, "pose") and "keypoints" in catalogue.kinds
        self._keypoint_shape = catalogue.keypoint_shape if is_pose else None
        kinds = "boxes", *_HELD[self._task], *(["keypoints"] if is_pose else [])
        self.holds = Holds(kinds, outlines_only=self._task == "segment")
        self._label_folders: dict[str, str] = {}

    @property
    def dataset_files(self) -> Collection[str]:
        return "data.yaml", *(f"{split}.txt" for split in SPLITS)

    @property
    def sure_files(self) -> Collection[str]:
        return ("data.yaml",)

    def _usual_files(self, stem: str, extension: str, entry: Entry) -> tuple[str, ...]:
        return (
            f"images/{entry.splits[0]}/{stem}.{extension}",
            f"labels/{entry.splits[0]}/{stem}.txt",
        )

    def files(self, entry: Entry) -> tuple[str, ...]:
        if not self.target.as_it_came:
            return super().files(entry)
        folder, _, stem = entry.key.rpartition(".")[0].rpartition("/")
        if folder not in self._label_folders:
            self._label_folders[folder] = join(trainers_label_folder(folder), "")
        return self.target.renamed(entry.key), f"{self._label_folders[folder]}{stem}.txt"

    @property
    def class_ids(self) -> Sequence[int]:
        return range(len(self.target.catalogue.names))

    def remarks(self) -> list[tuple[str, str]]:
        cause = "there is no validation split, so data.yaml names the originals for validation"
        return [] if self._has_validation else [("no-validation", cause)]

    @lazy
    def _has_validation(self) -> bool:
        return any("val" in entry.splits for entry in self.target.entries)

    def encode(self, output: Output) -> tuple[bytes, ...]:
        instances, size = output.labelled.instances, output.labelled.size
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
            if instances.keypoints is not None and self._keypoint_shape:
                points = instances.keypoints[row] / (width, height, 1)
                if self._keypoint_shape[1] == 2:
                    points[points[:, 2] == 0] = _ABSENT
                values += points[:, : self._keypoint_shape[1]].ravel().tolist()
            lines.append(f"{index}{' %.6f' * len(values) % tuple(values)}\n")
        return ("".join(lines).encode(),)

    def finalise(self, written: Sequence[Written], output: Storage) -> Mapping[str, bytes]:
        by_folder: dict[str, list[Written]] = {}
        class_count = 1
        for source in written if self.writes_pictures else map(_with_picture, written):
            by_folder.setdefault(source.patterns[-1][0].rpartition("/")[0], []).append(source)
            class_count = max(class_count, source.class_count)
        config: dict[str, Any] = {}
        files: dict[str, bytes] = {}
        header = _HEADER
        for split in SPLITS:
            members = split
            if split == "val" and not self._has_validation and not _folders_of(split, by_folder):
                members, header = TRAIN, header + _NO_VALIDATION
            if not (folders := _folders_of(members, by_folder)):
                continue
            roots = _exact_roots(folders, members, split == TRAIN, by_folder)
            if roots is None:
                files[f"{split}.txt"] = _picture_list(members, split == TRAIN, by_folder)
            roots = [root or "." for root in roots or [f"{split}.txt"]]
            config[split] = roots[0] if len(roots) == 1 else roots
        names = list(self.target.catalogue.names) or [str(index) for index in range(class_count)]
        config["nc"] = len(names)
        if shape := self._keypoint_shape:
            config["kpt_shape"] = list(shape)
            if (pairs := self.target.catalogue.keypoint_pairs) is not None:
                swaps = {a: b for pair in pairs for a, b in (pair, pair[::-1])}
                config["flip_idx"] = [swaps.get(at, at) for at in range(shape[0])]
        text = header + encode_yaml(config | {"names": names})
        return {"data.yaml": text.encode(), **files}

    def made(self, output: Storage) -> bool:
        header = _HEADER.encode()
        return (
            bool(output.stamp("data.yaml")) and output.read("data.yaml", 0, len(header)) == header
        )

    def _outline(self, instances: Instances, row: int) -> Array | None:
        oriented = instances.oriented_boxes
        if oriented is not None and not math.isnan(oriented[row, 0, 0]):
            return np.asarray(oriented[row])
        polygon = instances.polygons[row] if instances.polygons else None
        if polygon is None and self._task in ("segment", "obb"):
            return np.array(rectangle(*instances.boxes[row].tolist()))
        return None if polygon is None else one_ring(polygon)


def _task_for(kinds: Collection[str]) -> Task:
    """One kind of row for the whole dataset, because trainers take no mixture."""
    if "keypoints" in kinds:
        return "pose"
    if "polygons" in kinds or "masks" in kinds:
        return "segment"
    return "obb" if "oriented_boxes" in kinds else "detect"


def _with_picture(source: Written) -> Written:
    """For labels on their own, data.yaml names the folders that their pictures belong in."""
    return source._replace(
        patterns=[name_pattern(picture_beside("".join(source.patterns[0]), "jpg"))]
    )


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
