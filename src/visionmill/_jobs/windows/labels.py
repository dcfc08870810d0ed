"""The people of a clip as its labels give them, and reading those from MOT rows."""

from __future__ import annotations

import math
import posixpath
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from visionmill._codecs.text import MAX_YAML_BYTES, decode_text
from visionmill._formats.annotation import Shape, broken
from visionmill._formats.mot.rows import Table
from visionmill._formats.source import MAX_DOCUMENT_BYTES, Source
from visionmill._jobs.windows.settings import Choosing
from visionmill._runtime.arrays import Size
from visionmill._runtime.errors import Problem, UsageError, suggest, warning
from visionmill._video.clips import Clip

_PEOPLE = ("person", "pedestrian", "people", "human", "persons", "pedestrians")
_DETECTIONS = re.compile(r"(?i)(^|/)det(/[^/]*|\.txt)$")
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


def mot_labels(source: Source, clip: Clip, key: str, choosing: Choosing) -> Labels:
    file, is_truth = source.storage.address(key), not _DETECTIONS.search(key)
    text = decode_text(source.read(key, MAX_DOCUMENT_BYTES), file)
    table = Table(text, file, is_truth, _listed_classes(source, key))
    labels = Labels(file, "labels" if is_truth else "detections", clip.stated_size)
    if not is_truth:
        cause = "there is no ground truth, so people are taken from these detections"
        labels.problems.append(warning("model-labelled", file, cause))
    shift = _shift(clip, table.frames, labels)
    labels.shift = shift + (0 in table.frames)
    used = {str(s.label) for frame in table.frames.values() for s in frame.shapes}
    names = list(table.names or sorted(used))
    people = choosing.people
    wanted = {names[at] for at in person_classes(names, people, file)} if names else set()
    for number, frame in table.frames.items():
        origin = number - shift
        if fault := frame.fault:
            labels.problems.append(broken(fault.cause, file, fault.place, fault.kind).problem)
            labels.unknown.add(origin)
        least = -math.inf if is_truth else choosing.score
        labels.people[origin] = _people_among(frame.shapes, wanted, least)
    return labels


def _listed_classes(source: Source, key: str) -> list[str]:
    folder = posixpath.dirname(key)
    above = [posixpath.dirname(folder)] if posixpath.basename(folder) in ("gt", "det") else []
    for each in (posixpath.join(place, "labels.txt") for place in (folder, *above)):
        if source.storage.stamp(each) is not None:
            content = source.read(each, MAX_YAML_BYTES)
            lines = decode_text(content, source.storage.address(each)).split("\n")
            return [name for line in lines if (name := line.strip())]
    return []
