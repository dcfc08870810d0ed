"""Reading CVAT's XML."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence

from visionmill._codecs.documents import Node, children, decode_xml, text_at
from visionmill._formats.annotation import Annotation, Note, broken, fault_of, stated_size, whole
from visionmill._formats.cvat.shapes import Labels, add_element, is_on, join_groups
from visionmill._formats.reading.census import Census
from visionmill._formats.reading.collected import CollectedReader
from visionmill._formats.source import Source
from visionmill._formats.splits import split_of_name
from visionmill._runtime.errors import InputError, excerpt
from visionmill._runtime.storage import counting_order

FRAME = re.compile(r"(?is)(?:.*/)?frame_([0-9]{1,9})\.\w+")


class CvatReader(CollectedReader):
    format = "cvat"
    extensions = ("xml",)
    signature = re.compile(
        rb"(?s)\A(?=.*?<(\w+:)?annotations[\s>])(?=.*?<(\w+:)?(meta>|image\s|track\s))"
    )

    _pictures: Sequence[str] = ()  # sorted, once a video needs them

    def _decode(
        self, source: Source, content: bytes, key: str, census: Census
    ) -> Iterator[Annotation]:
        file = self.storage.address(key)
        root = decode_xml(content, file)
        if root.tag != "annotations":
            raise broken(f"it starts with {excerpt(root.tag)}, not <annotations>", file, root.line)
        labels, split = Labels(root), split_of_name(text_at(root, "meta/*/subset"))
        annotations = list(self._images(root, labels, file))
        is_video = not annotations and text_at(root, "meta/*/mode") == "interpolation"
        if is_video or root.find("track") is not None:
            annotations += self._frames(root, labels, source, key)
        for node in children(root):
            if node.tag not in ("version", "meta", "image", "track"):
                self._warn("unread-label", key, f"{excerpt(node.tag)} is not read here", node.line)
        census.declare(labels.names)
        for name, points in labels.skeletons.items():
            census.declare_keypoints(name, list(points))
        for annotation in annotations:
            annotation.split = annotation.split or split
            try:
                annotation.shapes = join_groups(annotation.shapes, file)
            except InputError as error:
                annotation.fault = fault_of(error)
            yield annotation

    def _images(self, root: Node, labels: Labels, file: str) -> Iterator[Annotation]:
        lines: dict[str, int] = {}
        for image in children(root, "image"):
            if not (name := image.get("name", "").strip()):
                self.problems.append(broken("the image has no name", file, image.line).problem)
                continue
            subset = image.get("subset", "").strip()
            annotation = Annotation(
                f"{subset}/{name}" if subset else name,
                size=stated_size(image.get("width"), image.get("height")),
                split=split_of_name(subset),
            )
            try:
                if (first := lines.get(annotation.picture)) is not None:
                    cause = f"{excerpt(name)} is listed on line {first} too; keep one of the two"
                    raise broken(cause, file, image.line, "second-label")
                lines[annotation.picture] = image.line
                for node in children(image):
                    add_element(annotation, node, node.attrib, labels, file)
            except InputError as error:
                annotation.fault = fault_of(error)
            yield annotation

    def _frames(self, root: Node, labels: Labels, source: Source, key: str) -> list[Annotation]:
        file = self.storage.address(key)
        if len(root.findall("meta/project/tasks/task")) > 1:
            cause = "the tracks of a project of several tasks are not read; export each task"
            raise InputError(cause, file=file, kind="unknown-format")
        size = stated_size(
            *(text_at(root, f"meta//original_size/{s}") for s in ("width", "height"))
        )
        names = self._frame_names(root, source, key)
        frames = {at: Annotation(name, size=size) for at, name in names.items()}
        folder, following = key[: key.rfind("/") + 1], dict(zip(names, [*names][1:], strict=False))
        for track in children(root, "track"):
            id = whole(track.get("id"), "the track's id", file, track.line)
            nodes = [(whole(n.get("frame"), "frame", file, n.line), n) for n in children(track)]
            given = {at for at, _ in nodes}
            last = max(given, default=0)
            for at, node in nodes:
                if at not in frames and is_on(node.get("outside")):
                    continue
                absent = Annotation(f"{folder}images/frame_{at:06}.png", size=size)
                frame = frames.setdefault(at, absent)
                try:
                    shape = add_element(frame, node, track.attrib | node.attrib, labels, file)
                except InputError as error:
                    frame.fault = fault_of(error)
                    continue
                if shape:
                    shape.track = id
                if shape and at < last and following.get(at, at) not in given:
                    cause = f"track {id} skips frames after frame {at}; it is not interpolated"
                    frames[following[at]].notes.append(Note("unread-label", cause, node.line))
        return list(frames.values())

    def _frame_names(self, root: Node, source: Source, key: str) -> dict[int, str]:
        """The pictures at hand, by frame number and in that order."""
        folder = key[: key.rfind("/") + 1]
        every = self._pictures = self._pictures or sorted(source.pictures.keys)
        keys = every[bisect_left(every, folder) : bisect_left(every, f"{folder}\U0010ffff")]
        if not keys and every and source.file is None and len(source.label_files("xml")) > 1:
            cause = "its frames are not beside it; give this file as the source, with --images"
            raise InputError(cause, file=self.storage.address(key), kind="missing-picture")
        keys = keys or every
        numbered = sorted((int(found[1]), k) for k in keys if (found := FRAME.fullmatch(k)))
        if len(names := dict(numbered)) < len(numbered):
            cause = "several clips' frames lie here; name the right folder with --images"
            raise InputError(cause, file=self.storage.address(key), kind="ambiguous-picture")
        if names or not keys:
            return names
        if text_at(root, "meta/*/size") != str(len(keys)):
            cause = (
                f"its frames cannot be told: the {len(keys)} pictures are not named like "
                "frame_000000.png, and their number is not the task's <size>"
            )
            raise InputError(cause, file=self.storage.address(key), kind="ambiguous-picture")
        file, step = self.storage.address(key), text_at(root, "meta/*/frame_filter")
        first = whole(text_at(root, "meta/*/start_frame") or 0, "start_frame", file, None)
        apart = max(whole(step.removeprefix("step=") or 1, "the frame step", file, None), 1)
        cause = "the pictures are not named like frame_000000.png, so frames go by their order"
        self._warn("frame-order", key, cause)
        return {first + at * apart: k for at, k in enumerate(sorted(keys, key=counting_order))}
