"""Reading a YOLO dataset."""

from __future__ import annotations

import contextlib
import os
import posixpath
from collections.abc import Iterable, Iterator

from visionmill._codecs.pictures import MAX_PICTURE_BYTES, EncodedPicture, file_type_of_name
from visionmill._formats.base import TRAIN, Entry, Loaded, ReadOptions
from visionmill._formats.orientation import turn_upright
from visionmill._formats.yolo.config import MAX_CLASSES, Config, read_config, read_names
from visionmill._formats.yolo.labels import RowKind, guess_kind, to_instances
from visionmill._formats.yolo.layout import NAME_FILES, Layout, join, label_folder
from visionmill._formats.yolo.rows import MAX_LABEL_BYTES, Row, read_rows
from visionmill._formats.yolo.writer import YoloWriter
from visionmill._geometry.labels import NO_PAIRS
from visionmill._model.sample import MAIN_VIEW, Sample, View
from visionmill._runtime.errors import InputError, UsageError, warning
from visionmill._runtime.storage import Storage, open_storage, read_whole

_YAML = (".yaml", ".yml")
_USUAL_CONFIGS = ("data.yaml", "data.yml", "dataset.yaml", "dataset.yml")
_FILES_TO_GUESS_FROM = 200


def open_yolo(source: str, options: ReadOptions) -> YoloReader:
    storage = open_storage(source)
    if os.path.isdir(storage.root):
        return YoloReader(storage, None, options)
    if not os.path.exists(storage.root):
        raise UsageError("there is no such folder or file", file=source, kind="no-source")
    if not source.lower().endswith(_YAML):
        raise UsageError("give a dataset's folder, or its data.yaml", file=source)
    folder = os.path.dirname(source) or "."
    config = _required_config(open_storage(folder), os.path.basename(source))
    return YoloReader(open_storage(_root_for(config, folder)), config, options)


class YoloReader:
    format = "yolo"

    def __init__(self, storage: Storage, config: Config | None, options: ReadOptions) -> None:
        self.storage = storage
        self._options = options
        tree = dict(storage.walk())
        config = config or _find_config(storage, tree)
        layout = Layout(storage, tree, config)
        self.entries, self.problems, self.folders = layout.entries, layout.problems, layout.folders
        self.class_names = config.names or _find_names(storage, tree)
        self.doubt = layout.doubt or self._doubt_about_the_root()
        if config.keypoint_shape and options.task in (None, "pose"):
            self._kind = RowKind(False, config.keypoint_shape, config.keypoint_pairs)
        else:
            spread = self.entries[:: max(1, len(self.entries) // _FILES_TO_GUESS_FROM)]
            self._kind = guess_kind(self._readable_rows(spread), options.task, storage.address())
        self.settings = (self._kind, options.pixels, options.label_frame)
        shape = self._kind.keypoint_shape
        if shape and shape[0] > 1 and self._kind.keypoint_pairs is None:
            file = config.file or storage.address()
            self.problems.append(warning("no-flip-table", file, f"if a recipe flips, {NO_PAIRS}"))

    def read(self, entry: Entry) -> list[bytes]:
        limits = zip(entry.files, (MAX_PICTURE_BYTES, MAX_LABEL_BYTES), strict=False)
        return [read_whole(self.storage, key, limit) for key, limit in limits]

    def parse(self, entry: Entry, contents: list[bytes]) -> Loaded:
        file, label_file = self.storage.address(entry.key), self.storage.address(entry.files[-1])
        picture = EncodedPicture(contents[0], file, self._options.pixels)
        rows = read_rows(contents[1], label_file) if entry.labelled else []
        as_stored = self._options.label_frame == "stored"
        size = picture.stored_size if as_stored else picture.size
        class_count = len(self.class_names) if self.class_names else None
        instances, problems = to_instances(rows, self._kind, size, class_count, label_file)
        if as_stored:
            instances = turn_upright(instances, size, picture.orientation)
        if picture.file_type != file_type_of_name(entry.key):
            cause = f"it is a {picture.file_type.upper()} file under another type's extension"
            problems.append(warning("wrong-extension", file, cause))
        return Loaded(Sample(entry.key, {MAIN_VIEW: View(picture, instances)}), picture, problems)

    def count_classes(self) -> int:
        used = (row.values[0] for row in self._readable_rows(self.entries))
        return 1 + int(max((index for index in used if 0 <= index < MAX_CLASSES), default=-1))

    def writer(self) -> YoloWriter:
        return YoloWriter(self.class_names, self._kind)

    def _readable_rows(self, entries: Iterable[Entry]) -> Iterator[Row]:
        for entry in entries:
            # A broken file is reported when its sample is read.
            with contextlib.suppress(InputError):
                if entry.labelled:
                    yield from read_rows(
                        read_whole(self.storage, entry.files[1], MAX_LABEL_BYTES), ""
                    )

    def _doubt_about_the_root(self) -> str | None:
        """Whether the user pointed at `images`, and so left the labels outside."""
        if any(entry.labelled for entry in self.entries):
            return None
        root = os.path.abspath(self.storage.address()).replace(os.sep, "/")
        labels = label_folder(root)
        if labels == root or not os.path.isdir(labels):
            return None
        above = posixpath.commonpath([root, labels])
        return f"the labels are in '{labels}'; give the folder that holds both, '{above}'"


def _required_config(storage: Storage, key: str) -> Config:
    config = read_config(storage, key)
    if config is None:
        cause = "it has neither 'names:' nor 'train:'; mend the file, or remove it"
        raise InputError(cause, file=storage.address(key))
    return config


def _find_config(storage: Storage, tree: dict[str, list[str]]) -> Config:
    names = [name for name in tree[""] if name.lower().endswith(_YAML)]
    for usual in _USUAL_CONFIGS:
        for name in names:
            if name.lower() == usual:
                return _required_config(storage, name)
    found = {name: config for name in names if (config := read_config(storage, name))}
    if len(found) > 1:
        cause = f"several files describe a dataset ({', '.join(found)}); give one as the source"
        raise UsageError(cause, file=storage.address())
    if found:
        return next(iter(found.values()))
    # Read from above, an unpacked archive would lose its names and splits.
    for folder, files in tree.items():
        if below := next((name for name in files if name.lower() in _USUAL_CONFIGS), None):
            cause = f"the dataset starts further down; give '{storage.address(folder)}'"
            raise UsageError(f"{cause}, where its {below} is", file=storage.address())
    return Config()


def _find_names(storage: Storage, tree: dict[str, list[str]]) -> list[str] | None:
    found: dict[str, list[str]] = {}
    for folder, files in tree.items():
        for name in files:
            is_list = name.lower() in NAME_FILES or name.lower().endswith(".names")
            if is_list and (names := read_names(storage, join(folder, name))):
                found[join(folder, name)] = names
        if found and not folder:  # the list at the top speaks for all
            break
    longest = max(found, key=lambda key: len(found[key]), default=None)
    if longest is None:
        return None
    for key, names in found.items():
        if names != found[longest][: len(names)]:
            cause = f"its classes differ from those in '{longest}'; keep one list"
            raise InputError(cause, file=storage.address(key))
    return found[longest]


def _root_for(config: Config, folder: str) -> str:
    """A data.yaml that is named may lie apart from its data; else the data is beside it."""
    train = next(iter(config.splits.get(TRAIN, ())), "")
    beside = train and not os.path.isabs(train) and os.path.exists(os.path.join(folder, train))
    stated = os.path.join(folder, os.path.expanduser(config.path))
    if config.path and not beside and os.path.exists(os.path.join(stated, train)):
        return os.path.normpath(stated)
    return folder
