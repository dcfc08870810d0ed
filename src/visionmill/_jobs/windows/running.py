"""The passes over all clips, and what they come to."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from visionmill._jobs.arguments import OnProgress, raise_first_error
from visionmill._jobs.results import Tally
from visionmill._jobs.windows.joining import Joined, join
from visionmill._jobs.windows.pieces import Piece
from visionmill._jobs.windows.planning import Planned
from visionmill._jobs.windows.progress import FrameCounter
from visionmill._jobs.windows.settings import Choosing
from visionmill._jobs.windows.storing import Outcome, Storer
from visionmill._runtime.errors import InputError, warning
from visionmill._runtime.executors import Executor, Serial, is_cluster


@dataclass(kw_only=True)
class WindowsResult(Tally):
    """`samples` to `bytes` are of the whole output. The run's counts are of clips.

    samples, windows: the same number.
    instances: people, counted once in each stored frame.
    incomplete, unseen: windows that were left out for a missing frame, and by `min_seen`.
    detected: frames that the detector saw in this run.
    """

    samples: int = 0
    windows: int = 0
    frames: int = 0
    clips: int = 0
    instances: int = 0
    tracks: int = 0
    splits: dict[str, int] = field(default_factory=dict)
    incomplete: int = 0
    unseen: int = 0
    bytes: int = 0
    detected: int = 0


def store_all(
    pieces: Sequence[Piece],
    storer: Storer,
    workforce: Executor,
    strict: bool,
    on_progress: OnProgress | None,
) -> list[Outcome]:
    outcomes = [Outcome(storer.is_fresh(piece)) for piece in pieces]
    due = [at for at, outcome in enumerate(outcomes) if not outcome.is_done]
    work = [pieces[at] for at in due]
    counter = on_progress and FrameCounter(work, storer.source, storer.storing, on_progress)
    storer.on_frame = counter.reach if counter else None
    if len(work) == 1 and not is_cluster(workforce):
        workforce = Serial()  # another process would be no quicker, and could not tell its progress
    with contextlib.closing(workforce.map(storer, work)) as results:
        for at, outcome in zip(due, results, strict=True):
            outcomes[at] = outcome
            raise_first_error([outcome.fault] if outcome.fault else [], when=strict)
            if counter:
                counter.finish(pieces[at])
            if storer.stop and storer.stop.is_set():
                break
    return outcomes


def join_all(
    planned: Sequence[Planned],
    outcomes: Sequence[Outcome],
    storer: Storer,
    choosing: Choosing,
    result: WindowsResult,
) -> list[Joined]:
    joined, rest = [], iter(outcomes)
    is_whole = storer.storing.fps is None and storer.storing.max_frames is None
    result.detected = sum(outcome.detected for outcome in outcomes)
    for clip, file, split, labels, pieces in planned:
        own = [next(rest) for _ in pieces]
        if faults := [outcome.fault for outcome in own if outcome.fault]:
            result.problems += faults
        elif not all(outcome.is_done for outcome in own):
            result.pending += 1
        else:
            try:
                notes = [storer.finished_note(piece) for piece in pieces]
                joined.append(join(clip, file, split, notes, labels, choosing, is_whole))
            except InputError as error:
                result.problems.append(error.problem)
                continue
            result.problems += dict.fromkeys(joined[-1].problems)
            was_decoded = any(outcome.was_decoded for outcome in own)
            result.processed += was_decoded
            result.unchanged += not was_decoded
    return joined


def count_up(clips: Sequence[Joined], result: WindowsResult, address: str) -> None:
    splits: Counter[str] = Counter()
    firsts: dict[str, str] = {}
    for clip in clips:
        splits[clip.split] += len(clip.windows)
        result.frames += len(clip.counts)
        result.instances += len(clip.people)
        result.tracks += len(np.unique(clip.track_ids))
        result.incomplete += clip.incomplete
        result.unseen += clip.unseen
        if (first := firsts.setdefault(clip.record.content, clip.record.name)) != clip.record.name:
            cause = f"the clips '{first}' and '{clip.record.name}' have the same frames"
            result.problems.append(warning("same-clip", address, cause))
    result.samples = result.windows = splits.total()
    result.clips, result.splits = len(clips), dict(+splits)
