"""Finding a YOLO dataset's pictures, their label files and their splits."""

from __future__ import annotations

import posixpath
import re
from collections import Counter

from visionmill._codecs.pictures import FILE_TYPES
from visionmill._codecs.text import decode_text
from visionmill._formats.base import TRAIN, Entry
from visionmill._formats.splits import SPLITS, split_of_folder, split_of_name
from visionmill._formats.yolo.config import Config
from visionmill._runtime.errors import InputError, Problem, warning
from visionmill._runtime.storage import Storage, fold_name, read_whole

MAX_LIST_BYTES = 2000 << 20
NAME_FILES = ("classes.txt", "obj.names", "_darknet.labels", "labels.txt")
_PICTURE_FOLDERS = ("images", "jpegimages")
_LABEL_FOLDERS = ("labels", "annotations")
_OTHER_LABELS = ("xml", "json", "csv", "tfrecord", "record")
_OTHER_PICTURES = ("heic", "heif", "avif", "gif", "dng", "jp2", "ppm", "pgm", "jxl")
_NOT_LABELS = re.compile(
    r"(classes|labels|readme.*|licen[cs]e.*|notes?|requirements|(train|val|test)[a-z_]*\d*)\.txt",
    re.IGNORECASE,
)


def label_folder(picture_folder: str, name: str = "labels") -> str:
    """Where trainers look for labels: the last `images` of the path becomes `labels`."""
    parts = picture_folder.split("/")
    for at in reversed(range(len(parts))):
        if parts[at].lower() in _PICTURE_FOLDERS:
            return "/".join([*parts[:at], name, *parts[at + 1 :]])
    return picture_folder


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


class Layout:
    def __init__(self, storage: Storage, tree: dict[str, list[str]], config: Config) -> None:
        self._storage = storage
        self._tree = tree
        self._config = config
        self.problems: list[Problem] = []
        self._pictures: dict[str, list[str]] = {}
        self._labels: dict[str, dict[str, str]] = {}  # folder, then stem, to file name
        self._other_files: Counter[str] = Counter()
        self._sort_files()
        self._folder_splits: dict[str, set[str]] = {}
        self._listed_splits: dict[str, set[str]] = {}
        self._split_folders: list[str] = []
        self._assign_splits()
        self._unused_labels: dict[str, set[str]] = {}
        self._folded_folders = {name.casefold(): name for name in tree}
        self._picture_folders: set[str] = set()
        self.entries = sorted(entry for folder in self._pictures for entry in self._entries(folder))
        places = (place for f in self._picture_folders for place in self._label_places(f))
        self.folders = sorted({*self._split_folders, *places})
        self.doubt: str | None = None
        self._check_labels()

    def _sort_files(self) -> None:
        for folder, names in self._tree.items():
            pictures, labels = [], {}
            for name in names:
                stem, _, extension = name.rpartition(".")
                extension = extension.lower()
                if extension == "txt":
                    labels[stem] = name
                elif stem and extension in FILE_TYPES:
                    pictures.append(name)
                elif extension in _OTHER_PICTURES:
                    cause = f"{extension.upper()} pictures are not read; convert it to JPEG or PNG"
                    self._warn("unread-picture", join(folder, name), cause)
                else:
                    self._other_files[extension] += 1
            if pictures:
                self._pictures[folder] = pictures
            self._labels[folder] = labels

    def _warn(self, kind: str, key: str, cause: str) -> None:
        self.problems.append(warning(kind, self._storage.address(key), cause))

    def _assign_splits(self) -> None:
        config = self._config
        for split, paths in config.splits.items():
            for path in paths:
                if self._assign(split, path):
                    continue
                cause = f"{split} is '{path}', which is not in this dataset's folder"
                line = config.lines.get(split)
                if split == TRAIN:
                    raise InputError(f"{cause}; mend the path", file=config.file, line=line)
                self.problems.append(warning("missing-split", config.file, cause, line))
        if config.splits.get(TRAIN):
            return
        stems = {name.rpartition(".")[0] for name in self._pictures.get("", ())}
        for stem, name in self._labels.get("", {}).items():
            is_list = stem.isalpha() and stem not in stems and _NOT_LABELS.fullmatch(name)
            if is_list and (named := split_of_name(stem)):
                self._read_list(named, name)

    def _assign(self, split: str, path: str) -> bool:
        for candidate in _candidates(self._config.path, path):
            folder, name = posixpath.split(candidate)
            if name.lower().endswith(".txt") and name in self._tree.get(folder, ()):
                self._read_list(split, candidate)
                return True
            if candidate in self._tree:
                self._split_folders.append(candidate)
                for below in self._pictures:
                    if not candidate or f"{below}/".startswith(f"{candidate}/"):
                        self._folder_splits.setdefault(below, set()).add(split)
                return True
        return False

    def _read_list(self, split: str, key: str) -> None:
        """A file that names a picture on each line, by any path that ends as the real one does."""
        file = self._storage.address(key)
        known = {join(folder, name) for folder, names in self._pictures.items() for name in names}
        by_name: dict[str, list[str]] = {}
        for picture in known:
            name = posixpath.basename(picture)
            for short in (name, name.rpartition(".")[0]):
                by_name.setdefault(short, []).append(picture)
        lines = decode_text(read_whole(self._storage, key, MAX_LIST_BYTES), file).split("\n")
        for number, line in enumerate(lines, 1):
            if not (path := line.strip().strip('"')):
                continue
            found = [each for each in _candidates(posixpath.dirname(key), path) if each in known]
            if not found and len(by_name.get(path, ())) == 1:
                found = by_name[path]
            if found:
                self._listed_splits.setdefault(found[0], set()).add(split)
            else:
                cause = f"the listed picture '{path[:200]}' is not in this dataset's folder"
                self.problems.append(warning("missing-picture", file, cause, number))

    def _entries(self, folder: str) -> list[Entry]:
        labels = self._match_labels(folder)
        stated = self._folder_splits.get(folder, set())
        # Without a word on training data, every picture is part of the dataset.
        unstated = set() if self._config.splits.get(TRAIN) else self._guess_split(folder)
        usual = _in_order(stated or unstated)
        entries, left_out = [], 0
        for name in self._pictures[folder]:
            key, splits = join(folder, name), usual
            if key in self._listed_splits:
                splits = _in_order(stated | self._listed_splits[key])
            if not splits:
                left_out += 1
            elif name in labels:
                entries.append(Entry(key, splits, (key, labels[name]), True))
            else:
                entries.append(Entry(key, splits, (key,), False))
        if entries:
            self._picture_folders.add(folder)
        if left_out:
            cause = f"{left_out} picture(s) here belong to no split, and were left out"
            self._warn("unlisted-picture", folder, cause)
        if shared := sum(len(entry.splits) > 1 for entry in entries):
            cause = (
                f"{shared} picture(s) are listed in several splits; each counts once, as training "
                "data if it is listed for training, so scores on them will flatter a model"
            )
            self._warn("split-overlap", folder, cause)
        return entries

    def _guess_split(self, folder: str) -> set[str]:
        # Beside an `images` tree, a folder without labels holds plots or masks, not samples.
        if label_folder(folder) == folder and any(label_folder(f) != f for f in self._pictures):
            stems = (name.rpartition(".")[0] for name in self._pictures[folder])
            if self._labels[folder].keys().isdisjoint(stems):
                return set()
        return {split_of_folder(folder) or TRAIN}

    def _match_labels(self, folder: str) -> dict[str, str]:
        """The label file of each picture in a folder that has one."""
        matched: dict[str, str] = {}
        stems = {name: name.rpartition(".")[0] for name in self._pictures[folder]}
        for place in self._label_places(folder):
            labels = self._labels[place]
            unused = self._unused_labels.setdefault(place, set(labels))
            for name, stem in stems.items():
                if stem in labels and name not in matched:
                    matched[name] = join(place, labels[stem])
            unused.difference_update(stems.values())
            # Then as Windows and macOS would match them, and `a.jpg.txt`.
            loose = {fold_name(stem): stem for stem in sorted(unused)}
            for name in sorted(stems.keys() - matched.keys()) if loose else ():
                if found := loose.get(fold_name(stems[name])) or loose.get(fold_name(name)):
                    matched[name] = join(place, labels[found])
                    unused.discard(found)
        return matched

    def _label_places(self, folder: str) -> list[str]:
        wanted = [*(label_folder(folder, name) for name in _LABEL_FOLDERS), folder]
        if wanted[0] == folder:
            wanted.append(join(folder, "labels"))
        real = (w if w in self._tree else self._folded_folders.get(w.casefold()) for w in wanted)
        return [place for place in dict.fromkeys(real) if place is not None]

    def _check_labels(self) -> None:
        orphans = [
            join(folder, labels[stem])
            for folder, labels in self._labels.items()
            for stem in sorted(self._unused_labels.get(folder, labels))
            if not _NOT_LABELS.fullmatch(labels[stem])
        ]
        unlabelled = [entry.key for entry in self.entries if not entry.labelled]
        for key in orphans:
            self._warn("orphan-label", key, "this label file has no picture")
        for key in unlabelled:
            self._warn("missing-label", key, "there is no label file, so it counts as background")
        if not unlabelled or len(unlabelled) < len(self.entries):
            return
        # Calling every picture background would be a silently wrong label on each of them.
        if others := [extension for extension in _OTHER_LABELS if self._other_files[extension]]:
            self.doubt = f"the labels seem to be .{others[0]} files, but only YOLO's .txt is read"
        elif orphans:
            self.doubt = (
                f"no picture has a label file, yet there are files such as '{orphans[0]}'; put "
                "labels beside the pictures, or in labels/ beside images/, under the same names"
            )


def _in_order(splits: set[str]) -> tuple[str, ...]:
    return tuple(split for split in SPLITS if split in splits)


def _candidates(base: str, path: str) -> list[str]:
    """Where a path may lie in the dataset's folder, the likeliest first.

    Paths are often those of another machine, so leading folders are dropped one by one, but never
    one that names a split.
    """
    found = []
    for whole in dict.fromkeys([join(base, path), path]):
        parts = [p for p in posixpath.normpath(whole.replace("\\", "/")).split("/") if p.strip(".")]
        own = len([p for p in path.replace("\\", "/").split("/") if p.strip(".")])
        for at in range(len(parts) + (not own)):
            found.append("/".join(parts[at:]))
            if at >= len(parts) - min(own, 2) and split_of_folder(parts[at] if own else ""):
                break
    return found
