"""Which of a dataset's pictures train, and which validate."""

from __future__ import annotations

import os
from typing import Any, NamedTuple, cast

import numpy as np

from visionmill._formats.base import Reader, ReadOptions
from visionmill._formats.dataset import Dataset, open_reader, require_pictures
from visionmill._formats.splits import SPLITS
from visionmill._runtime.errors import Problem, warning

_STAND_INS = 100  # training pictures that are scored where there are no others


class Part(NamedTuple):
    """subset: the indices to use; None for all."""

    data: Dataset
    subset: list[int] | None = None

    @property
    def indices(self) -> list[int] | range:
        return range(len(self.data)) if self.subset is None else self.subset

    def spread(self, most: int) -> list[int]:
        """Indices from all over it, but of a remote pack only from the first shards."""
        indices = self.indices
        if len(indices) <= most or self.data._shard_sizes:
            return list(indices[:most])
        return [indices[at] for at in np.linspace(0, len(indices) - 1, most).astype(int)]

    def keys(self) -> set[str]:
        return set(map(self.data._key, self.indices))

    def without(self, keys: set[str]) -> Part | None:
        kept = [at for at in self.indices if self.data._key(at) not in keys]
        if len(kept) == len(self.indices):
            return self
        return Part(self.data, kept) if kept else None


class Splits(NamedTuple):
    """validated_on: `val`, or `train` if no picture is held out."""

    reader: Reader
    training: Part
    validation: Part
    validated_on: str

    def are_jpegs(self) -> bool:
        keys = self.training.keys() | self.validation.keys()
        return all(key.lower().endswith((".jpg", ".jpeg")) for key in keys)


def open_splits(
    data: str | os.PathLike[str], options: ReadOptions, problems: list[Problem]
) -> Splits:
    reader = open_reader(data, options)
    if reader.format != "pack":
        require_pictures(reader)
    address = reader.storage.address()
    parts = {name: part for name in SPLITS if (part := _part(reader, name))}
    training = parts.pop("train", None)
    if training is None:
        listed = {key for part in parts.values() for key in part.keys()}  # noqa: SIM118
        training = cast(Part, _part(reader, None)).without(listed)
    if training is None:
        training = parts.pop(name := next(iter(parts)))
        cause = f"there are no training pictures, so those of the {name} split are trained on"
        problems.append(warning("no-train-split", address, cause))
    # Training on test pictures, or picking a checkpoint by them, would flatter their score.
    tested = parts["test"].keys() if "test" in parts else set()
    if shared := len(training.keys() & tested):
        rest = training.without(tested)
        outcome = "are not trained on" if rest else "there are no others, so they are trained on"
        cause = f"{shared} training picture(s) are also in the test split, and {outcome}"
        problems.append(warning("test-in-training", address, cause))
        training = rest or training
    if "val" in parts and (validation := parts["val"].without(training.keys() | tested)):
        return Splits(reader, training, validation, "val")
    cause = (
        "no picture is only in a validation split, so the metrics are of training pictures, and "
        "the last checkpoint counts as the best; `split`, or chip's --val-share, holds some out"
    )
    problems.append(warning("no-validation", address, cause))
    return Splits(reader, training, Part(training.data, training.spread(_STAND_INS)), "train")


def _part(reader: Reader, split: str | None) -> Part | None:
    if reader.format == "pack":
        from visionmill._formats.pack.dataset import PackDataset

        pack = cast(Any, reader)
        is_there = split is None or any(split in shard.splits for shard in pack.manifest.shards)
        return Part(PackDataset(pack, split)) if is_there else None
    entries = [entry for entry in reader.entries if split is None or split in entry.splits]
    return Part(Dataset(reader, entries)) if entries else None
