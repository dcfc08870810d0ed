"""`ImageSets`: which pictures are in which split."""

from __future__ import annotations

import re
from collections.abc import Callable

from visionmill._codecs.pictures import file_type_of_name
from visionmill._formats.base import TRAIN
from visionmill._formats.source import Source
from visionmill._formats.splits import in_usual_order, is_split_folder, split_of_name
from visionmill._runtime.storage import fold_name, name_of

_TASKS = ("main", "", "segmentation", "layout", "action")  # the first to list a picture decides
_LIST = re.compile(r"(?is)(.*/)?imagesets/(?:(main|segmentation|layout|action)/)?([^/]+)\.txt")
_PER_CLASS = re.compile(r"(?i).+_(train|val|trainval|test|default)")
_WHOLE = ("trainval", "default", "all")


class ImageSets:
    def __init__(self, source: Source, warn: Callable[[str, str, str], None]) -> None:
        self._listed: dict[str, dict[str, tuple[tuple[bool, int], set[str]]]] = {}
        self._unmet: dict[tuple[str, str], str] = {}
        for key in sorted(source.by_extension.get("txt", ())):
            if not (found := _LIST.fullmatch(key)) or _PER_CLASS.fullmatch(found[3]):
                continue
            root, task, stem = found[1] or "", (found[2] or "").lower(), found[3].lower()
            if stem not in _WHOLE and not is_split_folder(stem):
                warn("unread-label", key, "this list is not read; name it train, val or test")
                continue
            rank, split = (stem in _WHOLE, _TASKS.index(task)), split_of_name(stem) or TRAIN
            for line in source.text(key).split("\n"):
                if name := _name(line):
                    self._add(root, name, rank, split)
                    self._unmet.setdefault((root, name_of(name)), key)

    def _add(self, root: str, name: str, rank: tuple[bool, int], split: str) -> None:
        names = self._listed.setdefault(root, {})
        # A path may be another machine's, so it also goes by its last name, marked with a slash.
        for each in {name, "/" + name_of(name)} if "/" in name else {name}:
            if each not in names or rank < names[each][0]:
                names[each] = rank, set()
            if rank == names[each][0]:
                names[each][1].add(split)

    def splits(self, key: str) -> tuple[str, ...] | None:
        """None if no list is for this file's folder; empty if the lists leave it out."""
        parts = key.rpartition(".")[0].split("/")
        for depth in reversed(range(len(parts))):
            if names := self._listed.get(root := "".join(f"{part}/" for part in parts[:depth])):
                own = [fold_name(part) for part in parts[depth:]]
                self._unmet.pop((root, own[-1]), None)
                endings = [*("/".join(own[at:]) for at in range(len(own))), f"/{own[-1]}"]
                return next((in_usual_order(names[e][1]) for e in endings if e in names), ())
        return None

    def unmet(self) -> dict[str, list[str]]:
        """By list, the names that no picture was asked about."""
        names: dict[str, list[str]] = {}
        for (_, name), key in self._unmet.items():
            names.setdefault(key, []).append(name)
        return names


def _name(line: str) -> str:
    name = line.strip().replace("\\", "/").strip('"')
    has_extension = file_type_of_name(name) or name.lower().endswith(".xml")
    stem = name.rpartition(".")[0] if has_extension and "." in name else name
    return "" if name.startswith("# ") else fold_name(stem)
