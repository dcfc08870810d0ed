"""One pass over the source, with the output claimed."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from visionmill._formats.base import TRAIN, Entry, Reader, Writer, Written
from visionmill._jobs.augment.making import Maker, Outcome, Task
from visionmill._jobs.augment.survey import Surveyor
from visionmill._jobs.augment.variants import Settings
from visionmill._jobs.ledger import Ledger, Record
from visionmill._runtime.errors import Problem, UsageError, warning
from visionmill._runtime.executors import Executor
from visionmill._runtime.storage import Storage

_SECONDS_BETWEEN_SEGMENTS = 1.0


@dataclass
class AugmentResult:
    """`processed`, `unchanged`, `skipped`, `pruned` and `pending` count source samples.

    `pending` ones were still to do when the run was stopped. `written` counts the pictures that
    this run wrote, and `pictures` all that the output holds.
    """

    processed: int = 0
    unchanged: int = 0
    skipped: int = 0
    pruned: int = 0
    pending: int = 0
    written: int = 0
    pictures: int = 0
    seconds: float = 0.0
    problems: list[Problem] = field(default_factory=list)


@dataclass
class Run:
    output: Storage
    ledger: Ledger
    settings: Settings
    executor: Executor
    prune: bool
    verify: bool
    stop: threading.Event
    on_progress: Callable[[int, int], None]

    def once(
        self,
        reader: Reader,
        is_ready: Callable[[Entry, str], bool] = lambda entry, stamp: True,
        on_outcome: Callable[[Outcome], None] = lambda outcome: None,
    ) -> AugmentResult:
        writer, ledger = reader.writer(), self.ledger
        self._check_dataset_files(writer)
        result = AugmentResult(problems=[*reader.problems, *ledger.problems])
        gone = self._deal_with_gone_sources(reader, result)

        held_back: set[str] = set()

        def ready(entry: Entry, stamp: str) -> bool:
            if not is_ready(entry, stamp):
                held_back.add(entry.key)
            return entry.key not in held_back

        survey = Surveyor(
            reader, writer, self.output, ledger.records, self.settings, self.executor, self.verify
        ).survey(gone, ready)
        result.unchanged = survey.unchanged
        result.problems += survey.problems
        for key in survey.obsolete:
            self.output.delete(key)
        ledger.append([*survey.refreshed, *survey.shrunk])

        partners = [e for e in reader.entries if e.splits[0] == TRAIN and e.key not in held_back]
        maker = Maker(reader, writer, self.output, self.settings, partners)
        self._work(maker, survey.tasks, result, on_outcome)
        result.pending = len(reader.entries) - result.processed - result.unchanged - result.skipped
        self._finalise(reader, writer, result)
        ledger.tidy()
        return result

    def _check_dataset_files(self, writer: Writer) -> None:
        if self.ledger.is_new and not writer.made(self.output):
            for name in writer.dataset_files:
                if self.output.stamp(name):
                    cause = (
                        "visionmill did not write this file; choose a new or empty output folder"
                    )
                    raise UsageError(cause, file=self.output.address(name), kind="foreign-file")

    def _deal_with_gone_sources(self, reader: Reader, result: AugmentResult) -> list[Record]:
        """Prune them, or return their records."""
        records = self.ledger.records
        gone = [records[key] for key in sorted(records.keys() - {e.key for e in reader.entries})]
        # An empty source is more likely a disk that is not mounted than a wish to delete all.
        if gone and self.prune and reader.entries:
            for record in gone:
                for key in reversed(record.files()):
                    self.output.delete(key)
            self.ledger.append([Record(record.key) for record in gone])
            result.pruned = len(gone)
            return []
        if gone:
            cause = (
                f"{len(gone)} source(s), such as '{gone[0].key}', are gone or have moved, but "
                "their outputs are still here; --prune removes them"
            )
            result.problems.append(warning("source-gone", self.output.address(), cause))
        return gone

    def _unfinished(self, task: Task) -> Record | None:
        # Names that hold someone else's files are not claimed until their bytes prove to be ours.
        record = self.ledger.records.get(task.entry.key) if task.foreign else task.record
        return record and record._replace(settings="")

    def _work(
        self,
        maker: Maker,
        tasks: list[Task],
        result: AugmentResult,
        on_outcome: Callable[[Outcome], None],
    ) -> None:
        earlier = {task.entry.key: self.ledger.records.get(task.entry.key) for task in tasks}
        self.ledger.append([mark for task in tasks if (mark := self._unfinished(task))])
        finished: list[Record] = []
        last_segment = time.monotonic()
        self.on_progress(0, len(tasks))
        try:
            with contextlib.closing(self.executor.map(maker, tasks)) as outcomes:
                for done, outcome in enumerate(outcomes, 1):
                    task, record, problems, _ = outcome
                    result.problems += problems
                    if record:
                        result.processed += 1
                        result.written += len(task.numbers)
                        finished.append(record)
                    else:
                        result.skipped += 1
                        finished.append(self._take_back(outcome, earlier[task.entry.key]))
                    on_outcome(outcome)
                    self.on_progress(done, len(tasks))
                    if self.stop.is_set():
                        break
                    if time.monotonic() - last_segment > _SECONDS_BETWEEN_SEGMENTS:
                        self.ledger.append(finished)
                        finished, last_segment = [], time.monotonic()
        finally:
            self.ledger.append(finished)

    def _take_back(self, outcome: Outcome, earlier: Record | None) -> Record:
        """A skipped source keeps its earlier outputs, unless some have been replaced already."""
        key = outcome.task.entry.key
        if not outcome.wrote:
            return earlier or Record(key)
        for file in reversed(outcome.task.record.files()):
            if file not in outcome.task.foreign:
                self.output.delete(file)
        return Record(key)

    def _finalise(self, reader: Reader, writer: Writer, result: AugmentResult) -> None:
        written = [
            Written(record.patterns, record.tags, record.splits, record.class_count)
            for record in self.ledger.records.values()
            if record.settings
        ]
        result.pictures = sum(len(source.tags) for source in written)
        if not written:
            return
        if not any("val" in source.splits for source in written):
            cause = "there is no validation split, so data.yaml names the originals for validation"
            result.problems.append(warning("no-validation", reader.storage.address(), cause))
        files = writer.finalise(written)
        # Lists first, so that data.yaml never names one that is not there yet.
        for name, content in reversed(list(files.items())):
            if not self.output.stamp(name) or self.output.read(name) != content:
                self.output.put(name, content)
        for name in set(writer.dataset_files) - files.keys():
            self.output.delete(name)
