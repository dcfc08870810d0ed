"""The `convert` function."""

from __future__ import annotations

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Unpack

from visionmill._codecs.pictures import AbsentPicture
from visionmill._formats import window_arrays
from visionmill._formats.base import Loaded, Reader, Reading, ReadOptions, Task
from visionmill._formats.dataset import open_reader, require_samples
from visionmill._formats.reading.label_copies import LabelCopies
from visionmill._formats.registry import format_name
from visionmill._formats.writing import Writer
from visionmill._formats.writing.fitting import Labelled
from visionmill._jobs.convert.classes import ClassChanges
from visionmill._jobs.convert.combined import Combined
from visionmill._jobs.convert.losses import lost_of_the_whole
from visionmill._jobs.output.production import converting_writer, original
from visionmill._jobs.output.run import Run
from visionmill._jobs.placement import check_apart
from visionmill._model.sample import Sample
from visionmill._runtime.digest import digest
from visionmill._runtime.errors import Problem, UsageError, whole_number
from visionmill._runtime.executors import InChunks, make_executor
from visionmill._runtime.storage import open_storage
from visionmill._version import __version__

MAX_SHARDS = 99_999
_SOURCES_A_TASK = 32  # copying one takes less than handing it to a worker
Path = str | os.PathLike[str]


@dataclass
class Loss:
    what: str
    count: int


@dataclass
class ConvertResult:
    """`samples`, `instances`, `splits` and `lost` are of all that the output holds.

    The other counts are of this run, as in `augment`'s result.
    """

    format: str
    samples: int
    instances: int
    classes: list[str]
    splits: dict[str, int]
    lost: list[Loss]
    processed: int
    unchanged: int
    skipped: int
    pruned: int
    pending: int
    seconds: float
    problems: list[Problem] = field(default_factory=list)


def convert(
    src: Path | Sequence[Path],
    out: Path,
    *,
    to: str,
    rename: Mapping[str, str] | None = None,
    drop: Sequence[str] = (),
    classes: Sequence[str] | None = None,
    shards: int = 1,
    gzip: bool = False,
    strict: bool = False,
    prune: bool = False,
    workers: int | None = None,
    executor: str = "auto",
    address: str | None = None,
    stop: threading.Event | None = None,
    on_progress: Callable[[int, int], None] | None = None,
    **reading: Unpack[Reading],
) -> ConvertResult:
    """Write a dataset, or several merged by class name, in the format `to`.

    Pictures are copied as they are. Run it again and it does only what has changed.
    Temporal windows go only to `npz`, for which `out` is a file or a folder.

    rename: old class names to new ones; classes that get one name are merged.
    drop: classes whose objects are left out.
    classes: all the output's classes, in order.
    shards, gzip: for TFRecord, the files per split, and whether they are compressed.
    """
    started = time.perf_counter()
    sources = [src] if isinstance(src, (str, os.PathLike)) else list(src)
    if not sources or isinstance(drop, str) or isinstance(classes, str):
        raise UsageError("give at least one source, and lists of names for drop and classes")
    if window_arrays.is_named(to):
        from visionmill._jobs.window_arrays import convert_to_arrays

        if rename or drop or classes or gzip or shards != 1:
            raise UsageError("--to npz has no classes, shards or gzip; leave those options out")
        return convert_to_arrays(sources, out, stop, on_progress)
    to, options = format_name(to), ReadOptions(**reading, copies=LabelCopies(out))
    if to != "tfrecord" and (gzip or shards != 1):
        raise UsageError("shards and gzip are for --to tfrecord")
    readers = [open_reader(source, options) for source in sources]
    for reader in readers:
        require_samples(reader)
    changes = ClassChanges(dict(rename or {}), tuple(drop), classes and tuple(classes))
    copying = Copying(
        to, options.task, options.voc_origin, whole_number("shards", shards, 1, MAX_SHARDS), gzip
    )
    result = write_dataset(
        readers, out, copying, changes=changes, strict=strict, prune=prune, workers=workers,
        executor=executor, address=address, stop=stop, on_progress=on_progress,
    )  # fmt: skip
    options.copies.keep()
    result.seconds = time.perf_counter() - started
    return result


@dataclass(frozen=True)
class Copying:
    """A `Production` of the originals alone, in the usual layout of a format."""

    format: str
    task: Task | None = None
    voc_origin: int = 1
    shards: int = 1
    gzip: bool = False
    variants: int = 0
    needs_training: bool = False

    def digest(self, reader: Reader) -> str:
        catalogue = reader.catalogue
        facts = catalogue.names, catalogue.ids, sorted(catalogue.kinds), catalogue.keypoint_shape
        keypoints = catalogue.keypoint_shape and (catalogue.keypoint_pairs, catalogue.details)
        return digest(ascii((__version__, self, reader.settings, facts, keypoints)).encode())

    def writer(self, reader: Reader) -> Writer:
        options: dict[str, Any] = {
            k: getattr(self, k) for k in ("task", "voc_origin", "shards", "gzip")
        }
        return converting_writer(reader, self.format, **options)

    def outputs(
        self, loaded: Loaded, numbers: Sequence[int], partners: Sequence[Sample]
    ) -> Iterator[Labelled]:
        if not isinstance(loaded.picture, AbsentPicture):
            loaded.picture.check_ending()
        yield from (original(loaded) for _ in numbers)


def write_dataset(
    readers: Sequence[Reader],
    out: Path,
    copying: Copying,
    *,
    changes: ClassChanges | None = None,
    splits: Mapping[str, str] | None = None,
    strict: bool = False,
    prune: bool = False,
    workers: int | None = None,
    executor: str = "auto",
    address: str | None = None,
    stop: threading.Event | None = None,
    on_progress: Callable[[int, int], None] | None = None,
) -> ConvertResult:
    """`splits` gives each key a new split, as in `Combined`."""
    workforce, output = (
        InChunks(make_executor(executor, workers, address), _SOURCES_A_TASK),
        open_storage(out),
    )
    for each in readers:
        check_apart(each, output)
    reader = Combined(readers, changes, splits)
    writer = copying.writer(reader)
    run = Run(
        output,
        copying,
        workforce,
        prune=prune,
        strict=strict,
        stop=stop or threading.Event(),
        on_progress=on_progress,
        class_changes=changes.summary() if changes else "",
    )
    with output.claim():
        done = run.once(reader, writer)
    lost = Counter(run.totals.lost) + lost_of_the_whole(readers, reader, writer)
    return ConvertResult(
        format=copying.format,
        samples=done.pictures,
        instances=run.totals.instances,
        classes=reader.class_names(),
        splits=run.totals.splits,
        lost=[Loss(what, count) for what, count in lost.most_common()],
        processed=done.processed,
        unchanged=done.unchanged,
        skipped=done.skipped,
        pruned=done.pruned,
        pending=done.pending,
        seconds=0.0,
        problems=done.problems,
    )
