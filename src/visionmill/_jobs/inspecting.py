"""`visionmill inspect`: what a dataset holds."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass

from visionmill._formats.base import ReadOptions, Task
from visionmill._formats.dataset import open_reader, require_samples
from visionmill._runtime.errors import InputError, Problem

_KINDS = ("boxes", "polygons", "masks", "oriented_boxes", "keypoints")


@dataclass
class InspectResult:
    """`samples` leaves out the `skipped` ones, whose header or label file is broken."""

    format: str
    samples: int
    instances: int
    classes: list[str]
    splits: dict[str, int]
    instances_per_class: dict[str, int]
    label_kinds: list[str]
    backgrounds: int
    sizes: dict[str, int]
    skipped: int
    problems: list[Problem]


def inspect(src: str | os.PathLike[str], *, task: Task | None = None) -> InspectResult:
    """Count a dataset's samples and objects. Pictures are not decoded."""
    reader = open_reader(src, ReadOptions(task=task))
    require_samples(reader)
    problems = list(reader.problems)
    splits: Counter[str] = Counter()
    classes: Counter[int] = Counter()
    sizes: Counter[str] = Counter()
    kinds: set[str] = set()
    backgrounds = 0
    for entry in reader.entries:
        try:
            sample, _, warnings = reader.parse(entry, reader.read(entry))
        except InputError as error:
            problems.append(error.problem)
            continue
        problems += warnings
        splits[entry.splits[0]] += 1
        sizes["{}x{}".format(*sample.size)] += 1
        classes.update(sample.instances.classes.tolist())
        backgrounds += not len(sample.instances)
        if len(sample.instances):
            kinds.update(sample.instances._columns())
    names = reader.class_names or [str(index) for index in range(max(classes, default=-1) + 1)]
    per_class: Counter[str] = Counter()
    for index, count in classes.items():
        per_class[names[index]] += count
    return InspectResult(
        format=reader.format,
        samples=splits.total(),
        instances=classes.total(),
        classes=names,
        splits=dict(splits.most_common()),
        instances_per_class=dict(per_class.most_common()),
        label_kinds=[kind for kind in _KINDS if kind in kinds],
        backgrounds=backgrounds,
        sizes=dict(sizes.most_common()),
        skipped=len(reader.entries) - splits.total(),
        problems=problems,
    )
