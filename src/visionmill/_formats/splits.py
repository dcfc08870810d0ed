"""The names that people give their splits."""

from __future__ import annotations

import re

SPLITS = ("train", "val", "test")
_SPELLINGS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "eval", "minival"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split_of_name(name: str) -> str | None:
    """The split that a folder or list is named for: `val`, `train2017`, `obj_valid_data`."""
    for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name):
        if split := _SPELLINGS.get(re.sub(r"(set|data)$", "", word.lower())):
            return split
    return None


def split_of_folder(folder: str) -> str | None:
    """The innermost folder named just for a split; else one, such as `test_site`, that says so."""
    parts = folder.split("/")[::-1]
    plain = (_SPELLINGS.get(part.lower().rstrip("0123456789_- ")) for part in parts)
    return next(filter(None, plain), None) or next(filter(None, map(split_of_name, parts)), None)


def with_usual_splits(path: str) -> str:
    return "/".join(_SPELLINGS.get(part.lower(), part) for part in path.split("/"))
