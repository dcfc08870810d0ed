"""Who is in a clip's frames, by the source's own labels."""

from __future__ import annotations

import math
import posixpath
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from visionmill._codecs.text import MAX_YAML_BYTES, decode_text
from visionmill._formats.annotation import Shape, broken
from visionmill._formats.base import Entry, Reader
from visionmill._formats.mot.reader import MotReader
from visionmill._formats.mot.rows import Table
from visionmill._formats.registry import format_name, read_source
from visionmill._formats.source import MAX_DOCUMENT_BYTES, Source
from visionmill._jobs.windows.settings import Choosing
from visionmill._runtime.arrays import Size
from visionmill._runtime.errors import InputError, Problem, UsageError, suggest, warning
from visionmill._runtime.lazy import lazy
from visionmill._video.clips import Clip, is_video

_PEOPLE = ("person", "pedestrian", "people", "human", "persons", "pedestrians")
_DETECTIONS = re.compile(r"(?i)(^|/)det(/[^/]*|\.txt)$")
_LABEL_TYPES = ("txt", "json", "xml", "csv")
Person = tuple[float, float, float, float, int, float]  # corners, track or -1, score or NaN


@dataclass
class Labels:
    """By each frame's number in the source, and in its pixels. Frames in `unknown` are not used.

    kind: `labels`, or `detections` for a file of them. size: the frames', if the file states it.
    shift: from those numbers to MOT's, if the file tells.
    """

    file: str
    kind: str = "labels"
    size: Size | None = None
    shift: int | None = None
    people: dict[int, list[Person]] = field(default_factory=dict)
    unknown: set[int] = field(default_factory=set)
    problems: list[Problem] = field(default_factory=list)


def person_classes(names: Sequence[str], people: Sequence[str] | None, file: str) -> list[int]:
    wanted = {name.casefold() for name in people or _PEOPLE}
    if found := [at for at, name in enumerate(names) if name.casefold() in wanted]:
        return found
    if people is None and len(names) == 1 and names[0].isdigit():
        return [0]
    missing = (people or _PEOPLE)[0]
    cause = f"it has no class '{missing}'; name the class of people with --people; "
    raise UsageError(cause + suggest(missing, names[:200]), file=file, kind="unknown-class")


def usual_shift(clip: Clip) -> int:
    """What is added to a frame's own number to give MOT's, as the `mot` format has it."""
    if (first := min(clip.pictures, default=0)) <= 1:
        return 1 - first
    is_bare = posixpath.basename(clip.pictures[first]).rpartition(".")[0].isdigit()
    return 0 if is_bare else 1 - first


def _shift(clip: Clip, frames: Collection[int], labels: Labels) -> int:
    """The same for a file that has rows for these frames."""
    shift, cause = usual_shift(clip), ""
    if shift < 0 and max(frames, default=0) > max(clip.pictures) + shift:
        return 0  # they run on too far to count from the first picture
    if 0 in frames:
        if clip.pictures and not shift:
            cause = "its frames count from 0, and the pictures from 1; add 1 to every row's frame"
            raise broken(cause, labels.file, None)
        cause = "its frames count from 0, so 0 is the first picture"
    elif shift < 0:
        cause = f"the pictures start at {1 - shift}, which is taken as its frame 1"
    labels.problems += [warning("frame-order", labels.file, cause)] if cause else []
    return shift - (0 in frames)


def _people_among(shapes: Sequence[Shape], classes: set[str], least: float) -> list[Person]:
    """Rows that MOT marks as ignored come as crowds."""
    return [
        (*s.box, -1 if s.track is None else s.track, math.nan if s.score is None else s.score)
        for s in shapes
        if s.box and s.label in classes and not s.attributes.get("iscrowd")
        if s.score is None or s.score >= least
    ]


class LabelFinder:
    def __init__(self, source: Source, clips: Sequence[Clip], choosing: Choosing) -> None:
        self._source, self._storage, self._choosing = source, source.storage, choosing
        self._sharing: dict[str, int] = {}
        for clip in clips:
            home = f"{clip.home} {bool(clip.pictures)}"
            self._sharing[home] = self._sharing.get(home, 0) + 1

    def __call__(self, clip: Clip) -> Labels | None:
        """Raises `InputError` if its labels cannot be used."""
        asked = self._source.options.format
        if (not asked or format_name(asked) == "mot") and (key := self._mot_file(clip)):
            return self._from_mot(clip, key)
        if not clip.pictures:
            return self._from_cvat(clip)
        return self._from_dataset(clip)

    def _mot_file(self, clip: Clip) -> str | None:
        source = self._source
        if source.file and not is_video(source.file):
            if not source.file.lower().endswith(".txt"):
                return None
            if sum(self._sharing.values()) > 1:
                cause = "several clips lie beside these labels; give the folder of one"
                raise UsageError(cause, file=self._storage.address(source.file))
            return source.file
        stem = clip.key.rpartition(".")[0] if not clip.pictures else clip.home
        beside = [f"{stem}.txt", f"{clip.key}.txt"] if stem else []
        homes = [stem] * (not clip.pictures) + [clip.home] * self._is_alone(clip)
        truths, others = (
            [posixpath.join(home, name) for home in homes for name in (f"{k}/{k}.txt", f"{k}.txt")]
            for k in ("gt", "det")
        )
        for key in (*truths, *beside, *others):
            if self._storage.stamp(key) is not None:
                head = source.head(key)
                if key not in beside or not head.strip() or MotReader.signature.search(head):
                    return key
        return None

    def _is_alone(self, clip: Clip) -> bool:
        """Whether labels in its home can be no other clip's."""
        if self._source.file == clip.key:
            return sum(map(is_video, self._storage.names(clip.home))) == 1
        return self._sharing[f"{clip.home} {bool(clip.pictures)}"] == 1

    def _from_mot(self, clip: Clip, key: str) -> Labels:
        file, is_truth = self._storage.address(key), not _DETECTIONS.search(key)
        text = decode_text(self._source.read(key, MAX_DOCUMENT_BYTES), file)
        table = Table(text, file, is_truth, self._listed_classes(key))
        labels = Labels(file, "labels" if is_truth else "detections", clip.stated_size)
        if not is_truth:
            cause = "there is no ground truth, so people are taken from these detections"
            labels.problems.append(warning("model-labelled", file, cause))
        shift = _shift(clip, table.frames, labels)
        labels.shift = shift + (0 in table.frames)
        used = {str(s.label) for frame in table.frames.values() for s in frame.shapes}
        names = list(table.names or sorted(used))
        people = self._choosing.people
        wanted = {names[at] for at in person_classes(names, people, file)} if names else set()
        for number, frame in table.frames.items():
            origin = number - shift
            if fault := frame.fault:
                labels.problems.append(broken(fault.cause, file, fault.place, fault.kind).problem)
                labels.unknown.add(origin)
            least = -math.inf if is_truth else self._choosing.score
            labels.people[origin] = _people_among(frame.shapes, wanted, least)
        return labels

    def _listed_classes(self, key: str) -> list[str]:
        folder = posixpath.dirname(key)
        above = [posixpath.dirname(folder)] if posixpath.basename(folder) in ("gt", "det") else []
        for each in (posixpath.join(place, "labels.txt") for place in (folder, *above)):
            if self._storage.stamp(each) is not None:
                content = self._source.read(each, MAX_YAML_BYTES)
                lines = decode_text(content, self._storage.address(each)).split("\n")
                return [name for line in lines if (name := line.strip())]
        return []

    def _from_cvat(self, clip: Clip) -> Labels | None:
        """CVAT's XML for a video, under the video's name. Its frames count from 0, as ours do."""
        from visionmill._formats.cvat import FORMAT

        key = f"{clip.key.rpartition('.')[0]}.xml"
        if self._storage.stamp(key) is None:
            return None
        alone = Source(self._storage, key, self._source.options)
        alone.tree = {posixpath.dirname(key): [posixpath.basename(key)]}
        alone.pictures_elsewhere = lambda: None  # type: ignore[method-assign]
        if not FORMAT.find(alone):
            return None
        reader, labels = FORMAT.read(alone), Labels(self._storage.address(key))
        labels.problems += [each for each in reader.problems if each.kind != "no-pictures"]
        for entry in reader.entries:
            if not (found := re.search(r"([0-9]{1,18})\.\w+$", entry.key)):
                raise broken("its frames have names, and not numbers", labels.file, None)
            labels.size = self._add(labels, reader, entry, int(found[1])) or labels.size
        return labels

    def _from_dataset(self, clip: Clip) -> Labels | None:
        if isinstance(self._dataset, InputError):
            raise InputError.of(self._dataset.problem)
        if self._dataset is None:
            return None
        reader, entries = self._dataset
        own = {number: entries.get(key) for number, key in clip.pictures.items()}
        if not any(entry and entry.labelled for entry in own.values()):
            return None
        labels = Labels(self._storage.address(clip.key))
        for number, entry in own.items():
            if entry is None:
                labels.unknown.add(number)
            else:
                self._add(labels, reader, entry, number)
        if missing := sum(entry is None for entry in own.values()):
            cause = f"{missing} frame(s) are in no label file, and were left out"
            labels.problems.append(warning("unlisted-picture", labels.file, cause))
        return labels

    def _add(self, labels: Labels, reader: Reader, entry: Entry, number: int) -> Size | None:
        try:
            sample = reader.parse(entry, reader.read(entry)).sample
        except InputError as error:
            labels.problems.append(error.problem)
            labels.unknown.add(number)
            return None
        wanted = person_classes(self._names(reader), self._choosing.people, labels.file)
        found, count = sample.instances, len(sample.instances)
        tracks = [-1] * count if found.track_ids is None else found.track_ids.tolist()
        scores = [math.nan] * count if found.scores is None else found.scores.tolist()
        is_crowd = found._rows_where("iscrowd", (1,))
        labels.people[number] = [
            (*found.boxes[row].tolist(), tracks[row], scores[row])
            for row in range(count)
            if found.classes[row] in wanted and not is_crowd[row]
        ]
        return sample.size

    def _names(self, reader: Reader) -> Sequence[str]:
        return reader.catalogue.names or self._numbered_classes

    @lazy
    def _numbered_classes(self) -> list[str]:
        return self._dataset[0].class_names() if isinstance(self._dataset, tuple) else []

    @lazy
    def _dataset(self) -> tuple[Reader, dict[str, Entry]] | InputError | None:
        """The source as any other labelled format, such as CVAT, COCO or YOLO."""
        if not self._source.label_files(*_LABEL_TYPES):
            return None
        try:
            reader = read_source(self._source)
        except InputError as error:
            return error
        if reader.format in ("mot", "pictures", "folders"):
            return None
        return reader, {entry.key: entry for entry in reader.entries}
