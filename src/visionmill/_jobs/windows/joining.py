"""One clip's stored frames and people, joined into tracks and windows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from visionmill._formats.pack.manifest import Shard
from visionmill._formats.windows.manifest import ClipRecord
from visionmill._jobs.windows.labels import Labels, usual_shift
from visionmill._jobs.windows.pieces import Note, StoredFrame
from visionmill._jobs.windows.settings import Choosing
from visionmill._runtime.arrays import Array
from visionmill._runtime.digest import digest
from visionmill._runtime.errors import InputError, Problem, warning
from visionmill._video import tracking
from visionmill._video.clips import Clip
from visionmill._video.offsets import Shape, is_seen, step_of

_PLACES = ("offset", "length", "crc32c", "digest")


@dataclass
class Joined:
    """frames: columns by name. people: `x1 y1 x2 y2` in shares and score, `counts` a frame."""

    record: ClipRecord
    split: str
    shards: list[Shard]
    frames: dict[str, Array]
    counts: Array
    people: Array
    track_ids: Array
    windows: Array
    incomplete: int
    unseen: int
    problems: list[Problem]

    def as_mot(self) -> bytes:
        """In the source's pixels and frames, so that it labels the source."""
        numbers, sizes = (np.repeat(self.frames[n], self.counts, axis=0) for n in ("mot", "size"))
        boxes = self.people[:, :4] * np.tile(sizes, 2)
        boxes[:, 2:] -= boxes[:, :2]
        scores = np.nan_to_num(self.people[:, 4], nan=1.0)
        rows = zip(numbers.tolist(), self.track_ids.tolist(), boxes, scores, strict=True)
        row = "{},{},{:.2f},{:.2f},{:.2f},{:.2f},{:.4g},-1,-1,-1\n".format
        return "".join(row(n, track, *box, score) for n, track, box, score in rows).encode()


def join(
    clip: Clip, file: str, split: str, notes: Sequence[Note], labels: Labels | None,
    choosing: Choosing, is_whole: bool,
) -> Joined:  # fmt: skip
    """is_whole: whether every frame of the source was asked for. Raises `InputError`."""
    problems = [problem for note in notes for problem in note.problems]
    stored = [frame for note in notes for frame in note.frames]
    if not stored:
        raise InputError.of(problems[0])
    shift = labels.shift if labels and labels.shift is not None else usual_shift(clip)
    frames, shards = _columns(notes, stored, shift), [s for note in notes for s in note.shards]
    if len(sizes := {frame.size for frame in stored}) > 1:
        cause = f"its frames are of {len(sizes)} sizes; each is stretched on its own"
        problems.append(warning("changing-size", file, cause))
    if labels:
        problems += [*labels.problems, *_doubts(clip, labels, stored, is_whole)]
        people, tracks = map(list, zip(*(_labelled(labels, each) for each in stored), strict=True))
    else:
        people = [np.array(frame.found).reshape(-1, 5) for frame in stored]
        tracks = [np.full(len(each), -1) for each in people]
    _link_the_rest(frames["number"], people, tracks, choosing.gate)
    usable = np.flatnonzero([not labels or f.origin not in labels.unknown for f in stored])
    numbers, times = frames["number"][usable], frames["time"][usable]
    if not len(usable):
        raise InputError("none of its frames has usable labels", file=file, kind="no-labels")
    rows, incomplete = choosing.shape.windows(numbers, times, choosing.stride)
    seen = is_seen(usable[rows], tracks, choosing.min_seen)
    if not len(rows):
        problems.append(why_none(choosing.shape, numbers, times, file))
    elif not seen.any():
        cause = f"no person is in {choosing.min_seen} past frames of any of its {len(rows):,} "
        cause += "windows; lower --min-seen, or give 0 to keep all"
        problems.append(warning("nobody-seen", file, cause))
    elif incomplete:
        cause = f"{incomplete:,} window(s) need a frame that is missing, and were left out"
        problems.append(warning("missing-frame", file, cause))
    content = digest(*(note.content.encode() for note in notes))
    kind = labels.kind if labels else "detector" if notes[0].model else "none"
    return Joined(
        ClipRecord(clip.name, content, kind), split, shards, frames,
        np.array([len(each) for each in people]), np.concatenate(people), np.concatenate(tracks),
        usable[rows][seen], incomplete, int((~seen).sum()), problems,
    )  # fmt: skip


def too_short(length: int, needed: int, file: str) -> Problem:
    cause = f"it has {length:,} frame(s), and one window needs {needed:,}; use a longer clip, or "
    return warning("short-clip", file, cause + "nearer --past and --future offsets")


def why_none(shape: Shape, numbers: Array, times: Array, file: str) -> Problem:
    step = step_of(numbers, times)
    if numbers[-1] - numbers[0] + 1 < shape.span(step):
        return too_short(len(numbers), shape.span(step), file)
    if len({*shape.in_frames(step).tolist()}) < len(shape.offsets):
        cause = f"at its {1 / step:.3g} frames a second, two offsets are one frame; spread them"
    else:
        apart = int(np.median(np.diff(numbers)))
        cause = (
            f"every window needs a frame that is missing: it has {len(numbers):,} of the numbers"
        )
        cause += f" {numbers[0]} to {numbers[-1]}, mostly {apart} apart, and offsets go by number; "
        cause += "choose offsets that fit, number the pictures in turn, or lower --fps"
    return warning("missing-frame", file, cause)


def _columns(notes: Sequence[Note], stored: list[StoredFrame], shift: int) -> dict[str, Array]:
    columns = {n: np.array([getattr(f, n) for f in stored], np.uint64) for n in _PLACES}
    columns |= {n: np.array([getattr(f, n) for f in stored]) for n in ("number", "time", "size")}
    before = np.cumsum([0, *(len(note.shards) for note in notes[:-1])])
    shards = (at + f.shard for at, note in zip(before, notes, strict=True) for f in note.frames)
    mot = [frame.origin + shift for frame in stored]
    return columns | {"shard": np.fromiter(shards, np.int64), "mot": np.array(mot)}


def _labelled(labels: Labels, frame: StoredFrame) -> tuple[Array, Array]:
    """Boxes are clipped to the frame, and those wholly outside it are left out."""
    rows = labels.people.get(frame.origin, [])
    people = np.array([(*row[:4], row[5]) for row in rows]).reshape(-1, 5)
    people[:, :4] = (people[:, :4] / (frame.size * 2)).clip(0, 1)
    has_area = (people[:, 2:4] > people[:, :2]).all(axis=1)
    return people[has_area], np.array([row[4] for row in rows], np.int64)[has_area]


def _link_the_rest(numbers: Array, people: list[Array], tracks: list[Array], gate: float) -> None:
    """Boxes without a track get one, numbered after those that the labels give."""
    if any((each < 0).any() for each in tracks):
        highest = max(int(each.max(initial=0)) for each in tracks)
        loose = (boxes[each < 0, :4] for boxes, each in zip(people, tracks, strict=True))
        linked = tracking.link(zip(numbers.tolist(), loose, strict=True), gate)
        for each, found in zip(tracks, linked, strict=True):
            each[each < 0] = found + highest


def _doubts(clip: Clip, labels: Labels, stored: list[StoredFrame], is_whole: bool) -> list[Problem]:
    """Signs that the labels are of another clip, or of a part of this one."""
    problems, file = [], labels.file
    if labels.size and (size := stored[0].size) != labels.size:
        cause = "its labels are for frames of {} x {}, but the frames are {} x {}; use the frames "
        cause += "that were labelled, or mend the stated size"
        raise InputError(cause.format(*labels.size, *size), file=file, kind="size-mismatch")
    origins = set(clip.pictures) or {frame.origin for frame in stored}
    if (clip.pictures or is_whole) and (strays := labels.people.keys() - origins):
        cause = f"{len(strays):,} frame(s) have labels but no picture"
        if len(strays) == len(labels.people):
            raise InputError(cause, file=file, kind="missing-picture")
        problems.append(warning("orphan-label", file, f"{cause}, and were left out"))
    last = max(labels.people, default=-math.inf)
    if (after := sum(frame.origin > last for frame in stored)) > len(stored) // 10:
        cause = (
            f"it has no rows for the last {after:,} frame(s), which count as showing nobody; if "
        )
        cause += "they were not labelled, leave them out with --max-frames"
        problems.append(warning("missing-label", file, cause))
    rows = [(row, f.size) for f in stored for row in labels.people.get(f.origin, ())]
    outside = sum(row[0] >= width or row[1] >= height for row, (width, height) in rows)
    if outside > len(rows) // 10:
        cause = f"{outside:,} of {len(rows):,} boxes lie wholly outside their frames, and were left"
        problems.append(warning("box-outside", file, f"{cause} out; is it for larger frames?"))
    return problems
