"""Reading a YOLO dataset."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from visionmill._codecs.pictures import (
    MAX_PICTURE_BYTES,
    AbsentPicture,
    EncodedPicture,
    file_type_of_name,
)
from visionmill._formats.base import MAX_CLASSES, Catalogue, Entry, Loaded
from visionmill._formats.reading.labels_outside import yolo_labels_outside
from visionmill._formats.reading.opened import open_picture
from visionmill._formats.reading.orientation import turn_upright
from visionmill._formats.source import Source
from visionmill._formats.yolo.config import Config
from visionmill._formats.yolo.discovery import (
    find_config,
    find_names,
)
from visionmill._formats.yolo.labels import read_instances
from visionmill._formats.yolo.layout import Layout
from visionmill._formats.yolo.row_kind import RowKind, guess_kind
from visionmill._formats.yolo.rows import MAX_LABEL_BYTES, Row, read_rows
from visionmill._geometry.labels import NO_PAIRS
from visionmill._model.instances import NO_INSTANCES
from visionmill._model.sample import MAIN_VIEW, Sample, View
from visionmill._runtime.errors import InputError, warning
from visionmill._runtime.storage import read_whole

_FILES_TO_GUESS_FROM = 200


class YoloReader:
    format = "yolo"

    def __init__(self, source: Source, config: Config | None, has_pictures: bool) -> None:
        storage, tree, options = source.storage, source.tree, source.options
        self.storage, self.has_pictures, self._options = storage, has_pictures, options
        config = config or find_config(storage, tree)
        layout = Layout(storage, tree, config)
        self.entries, self.folders = layout.entries, layout.folders
        self.problems = source.remarks(has_pictures) + source.unread_pictures() + layout.problems
        self._names = config.names or find_names(storage, tree) or []
        if not self._names and source.split and (above := storage.parent()):
            cause = "it is not read, so classes are only numbers; give its folder as the source"
            if above.stamp("data.yaml"):
                self.problems.append(warning("unread-label", above.address("data.yaml"), cause))
        has_labels = any(entry.labelled for entry in self.entries)
        self.doubt = layout.doubt or (None if has_labels else yolo_labels_outside(storage))
        spread = self.entries[:: max(1, len(self.entries) // _FILES_TO_GUESS_FROM)]
        rows = list(self._readable_rows(spread))
        if config.keypoint_shape and options.task not in ("segment", "obb"):
            self._kind = RowKind(False, config.keypoint_shape, config.keypoint_pairs)
        else:
            self._kind = guess_kind(rows, options.task, storage.address())
        self.settings = (self._kind, options)
        self._note_what_rows_hold(rows, config.file or storage.address())

    def _note_what_rows_hold(self, rows: list[Row], file: str) -> None:
        kind, task = self._kind, self._options.task
        is_long = {len(row.values) > 6 for row in rows}
        boxes_only = task == "detect" or kind.mostly_boxes
        has_shapes = True in is_long and not (kind.keypoint_shape or boxes_only)
        shape = None if boxes_only else kind.keypoint_shape
        kinds = ["keypoints"] if shape else []
        kinds += ["oriented_boxes" if kind.oriented else "polygons"] if has_shapes else []
        self.catalogue = Catalogue(
            self._names, None, (), frozenset(kinds), shape, kind.keypoint_pairs
        )
        if has_shapes and len(is_long) > 1 and task is None:
            cause = (
                "box rows and shape rows are mixed, and Ultralytics skips a file that has both; "
                "task detect makes all of them boxes, and segment or obb makes boxes rectangles"
            )
            self.problems.append(warning("mixed-rows", self.storage.address(), cause))
        has_sides = kind.keypoint_shape and kind.keypoint_shape[0] > 1 and not boxes_only
        if has_sides and kind.keypoint_pairs is None:
            self.problems.append(warning("no-flip-table", file, f"if a recipe flips, {NO_PAIRS}"))

    def stamps(self) -> list[str]:
        return list(map(self.stamp, self.entries))

    def stamp(self, entry: Entry) -> str:
        stamp, files = self.storage.stamp, entry.files
        return f"{stamp(files[0])} {stamp(files[1]) if entry.labelled else ''}"

    def read(self, entry: Entry) -> list[bytes]:
        picture = (
            read_whole(self.storage, entry.key, MAX_PICTURE_BYTES) if self.has_pictures else b""
        )
        return [
            picture,
            *(read_whole(self.storage, key, MAX_LABEL_BYTES) for key in entry.files[1:]),
        ]

    def parse(self, entry: Entry, contents: list[bytes]) -> Loaded:
        file, label_file = self.storage.address(entry.key), self.storage.address(entry.files[-1])
        picture: EncodedPicture | AbsentPicture = AbsentPicture.of_unknown_size(file)
        size, turn, sensor, problems = picture.size, 1, None, []
        if self.has_pictures:
            picture, sensor, remarks = open_picture(contents[0], file, self._options)
            assert isinstance(picture, EncodedPicture)
            size, problems = picture.size, list(remarks)
            if self._options.label_frame == "stored":
                size, turn = picture.stored_size, picture.orientation
            if picture.file_type != file_type_of_name(entry.key):
                cause = f"it is a {picture.file_type.upper()} file under another type's extension"
                problems.append(warning("wrong-extension", file, cause))
        instances, repairs = read_instances(
            contents[1] if entry.labelled else b"",
            self._kind,
            size,
            len(self._names) or None,
            label_file,
        )
        if self._options.task == "detect":
            instances = NO_INSTANCES._with(boxes=instances.boxes, classes=instances.classes)
        view = View(picture, turn_upright(instances, size, turn), sensor=sensor)
        return Loaded(Sample(entry.key, {MAIN_VIEW: view}), picture, repairs + problems)

    def class_names(self) -> list[str]:
        if self._names:
            return list(self._names)
        used = (row.values[0] for row in self._readable_rows(self.entries))
        highest = max((index for index in used if 0 <= index < MAX_CLASSES), default=-1)
        return [str(index) for index in range(int(highest) + 1)]

    def _readable_rows(self, entries: Iterable[Entry]) -> Iterator[Row]:
        for entry in entries:
            # A broken file is reported when its sample is read.
            with contextlib.suppress(InputError):
                if entry.labelled:
                    yield from read_rows(
                        read_whole(self.storage, entry.files[1], MAX_LABEL_BYTES), ""
                    )
