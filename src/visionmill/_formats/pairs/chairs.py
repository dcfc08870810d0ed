"""FlyingChairs: 00001_img1.ppm, 00001_img2.ppm and 00001_flow.flo, and a list of their splits."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping

from visionmill._codecs.text import MAX_YAML_BYTES
from visionmill._formats.base import TRAIN
from visionmill._formats.pairs.pair import Folders, Pair, tagged
from visionmill._formats.source import Source
from visionmill._runtime.errors import InputError, excerpt
from visionmill._runtime.storage import folder_of, name_of

SPLIT_LIST = "FlyingChairs_train_val.txt"
_MEMBER = re.compile(r"(.+)_(?:img[12]\.ppm|flow\.flo)")
_SPLITS = {"1": TRAIN, "2": "val"}


def pairs(folders: Folders) -> Iterator[Pair]:
    keys = (key for end in ("ppm", "flo") for key in folders.source.by_extension.get(end, ()))
    stems = {found[1] for found in map(_MEMBER.fullmatch, keys) if found}
    ordered = _in_order(stems)
    splits = _listed_splits(folders.source, ordered) if stems else {}
    for stem in ordered:
        folder, flow = folder_of(stem), tagged(stem, "_flow.flo")
        pictures = {}
        for view, name in (("first", "_img1"), ("second", "_img2")):
            pictures[view] = folders.present(tagged(stem, f"{name}.png")) or tagged(
                stem, f"{name}.ppm"
            )
        key, truths = pictures["first"].key, {"flow": flow} if folders.has(flow.key) else {}
        yield Pair(key, key, folder, splits.get(stem) or folders.split(folder), pictures, truths)


def split_list_of(source: Source) -> str | None:
    return next(iter(source.named(re.escape(SPLIT_LIST), "txt")), None)


def encode_split_list(splits: Mapping[str, str]) -> bytes:
    """From each pair's split, by its stem."""
    return b"".join(b"1\n" if splits[stem] == TRAIN else b"2\n" for stem in _in_order(splits))


def _in_order(stems: Iterable[str]) -> list[str]:
    """The list's order is that of the flow files' names."""
    return sorted(stems, key=lambda stem: f"{stem}_flow.flo")


def _listed_splits(source: Source, stems: list[str]) -> dict[str, str]:
    if (key := split_list_of(source)) is None:
        return {}
    file, splits = source.storage.address(key), []
    for number, line in enumerate(source.text(key, MAX_YAML_BYTES).split("\n")):
        if word := line.strip():
            if word not in _SPLITS:
                cause = f"a line must be 1 for training or 2 for validation, not {excerpt(word)}"
                raise InputError(cause, file=file, line=number + 1)
            splits.append(_SPLITS[word])
    if len(splits) == len(stems):
        return dict(zip(stems, splits, strict=True))
    # A part of the dataset, with the list of the whole.
    names = [name_of(stem) for stem in stems]
    if all(re.fullmatch(r"\d{1,9}", name) and 0 < int(name) <= len(splits) for name in names):
        return {stem: splits[int(name) - 1] for stem, name in zip(stems, names, strict=True)}
    cause = f"it has {len(splits):,} lines for {len(stems):,} pairs; give it one line for each"
    raise InputError(cause, file=file)
