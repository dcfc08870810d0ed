"""One pass over the source, with the output claimed."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from visionmill._formats.base import TRAIN, Entry, Reader, Writer, Written
from visionmill._jobs.augment.leftovers import Leftovers, Meanings, delete_files
from visionmill._jobs.augment.making import Maker, Outcome, Work
from visionmill._jobs.augment.receipt import Receipt
from visionmill._jobs.augment.survey import Surveyor
from visionmill._jobs.augment.variants import Settings
from visionmill._jobs.ledger import Ledger, Record
from visionmill._runtime.errors import InputError, Problem, UsageError, warning
from visionmill._runtime.executors import Executor
from visionmill._runtime.lazy import lazy
from visionmill._runtime.storage import Storage

_SECONDS_BETWEEN_SEGMENTS = 1.0
_SAID_ONCE = ("damaged-ledger", "source-moved")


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
        writer, stamps = reader.writer(), reader.stamps()
        receipt = Receipt(reader, writer, stamps, self.settings, self.output)
        if not self.verify and (idle := receipt.look_up()):
            pictures, warnings = idle
            problems = reader.problems + warnings
            return AugmentResult(unchanged=len(stamps), pictures=pictures, problems=problems)
        result = self._in_full(reader, writer, stamps, is_ready, on_outcome)
        records, own = self.ledger.records, result.problems[len(reader.problems) :]
        is_clean = result.processed + result.unchanged == len(stamps) == len(records)
        if is_clean and not any(problem.kind in _SAID_ONCE for problem in own):
            receipt.issue(records.values(), result.pictures, own)
        return result

    @lazy
    def ledger(self) -> Ledger:
        return Ledger(self.output)

    def _in_full(
        self,
        reader: Reader,
        writer: Writer,
        stamps: list[str],
        is_ready: Callable[[Entry, str], bool],
        on_outcome: Callable[[Outcome], None],
    ) -> AugmentResult:
        ledger = self.ledger
        if self.output.stamp(writer.dataset_files[0]) and not writer.made(self.output):
            self._refuse_if_foreign(writer.dataset_files[0])
        result = AugmentResult(problems=[*reader.problems, *ledger.problems])
        meanings, leftovers = Meanings(reader.class_names), Leftovers(reader, self.output, ledger)
        result.pruned = leftovers.prune() if self.prune else 0
        leftovers.refuse_changed_classes(meanings)

        held_back: set[str] = set()

        def ready(entry: Entry, stamp: str) -> bool:
            if not is_ready(entry, stamp):
                held_back.add(entry.key)
            return entry.key not in held_back

        survey = Surveyor(
            reader,
            writer,
            self.output,
            stamps,
            ledger.records,
            self.settings,
            self.executor,
            self.verify,
        ).survey(leftovers.gone, meanings, ready)
        result.unchanged = survey.unchanged
        result.problems += survey.problems
        for key in survey.obsolete:
            self.output.delete(key)
        ledger.append([*survey.refreshed, *survey.shrunk])

        partners = [e for e in reader.entries if e.splits[0] == TRAIN and e.key not in held_back]
        maker = Maker(reader, writer, self.output, self.settings, partners, meanings)
        self._work(maker, survey.to_make, result, on_outcome)
        result.pending = len(reader.entries) - result.processed - result.unchanged - result.skipped
        result.problems += leftovers.settle()
        self._finalise(reader, writer, result)
        ledger.tidy()
        return result

    def _refuse_if_foreign(self, name: str) -> None:
        if name not in self.ledger.dataset_files:
            cause = "visionmill did not write this file; move it away, or choose another output"
            raise UsageError(cause, file=self.output.address(name), kind="foreign-file")

    def _unfinished(self, work: Work) -> Record | None:
        old = self.ledger.records.get(work.entry.key)
        # Names that hold someone else's files are not claimed until their bytes prove to be ours.
        record = old if work.foreign else work.record
        if record and old:
            record = record._replace(
                class_count=old.class_count, meaning=old.meaning, picture=old.picture
            )
        return record and record._replace(settings="")

    def _work(
        self,
        maker: Maker,
        to_make: list[Work],
        result: AugmentResult,
        on_outcome: Callable[[Outcome], None],
    ) -> None:
        earlier = {work.entry.key: self.ledger.records.get(work.entry.key) for work in to_make}
        self.ledger.append([mark for work in to_make if (mark := self._unfinished(work))])
        finished: list[Record] = []
        last_segment = time.monotonic()
        self.on_progress(0, len(to_make))
        try:
            with contextlib.closing(self.executor.map(maker, to_make)) as outcomes:
                for done, outcome in enumerate(outcomes, 1):
                    work, record, problems, _ = outcome
                    result.problems += problems
                    if record:
                        result.processed += 1
                        result.written += len(work.numbers)
                        finished.append(record)
                    else:
                        result.skipped += 1
                        finished.append(
                            self._take_back(outcome, earlier[work.entry.key], maker.meanings)
                        )
                    on_outcome(outcome)
                    self.on_progress(done, len(to_make))
                    if self.stop.is_set():
                        break
                    if time.monotonic() - last_segment > _SECONDS_BETWEEN_SEGMENTS:
                        self.ledger.append(finished)
                        finished, last_segment = [], time.monotonic()
        finally:
            self.ledger.append(finished)

    def _take_back(self, outcome: Outcome, earlier: Record | None, meanings: Meanings) -> Record:
        """A skipped source keeps its earlier outputs, if they are whole and mean what they did."""
        work = outcome.work
        if earlier and not outcome.wrote and meanings.hold_for(earlier):
            return earlier
        if earlier or outcome.wrote:
            delete_files(self.output, (f for f in work.record.files() if f not in work.foreign))
        return Record(work.entry.key)

    def _finalise(self, reader: Reader, writer: Writer, result: AugmentResult) -> None:
        written = [
            Written(record.patterns, record.tags, record.splits, record.class_count)
            for record in self.ledger.records.values()
            if record.settings
        ]
        result.pictures = sum(len(source.tags) for source in written)
        # What is written by then would describe only a part of the output.
        if not written or (self.stop.is_set() and result.pending):
            return
        splits = {split for each in {entry.splits for entry in reader.entries} for split in each}
        source = reader.storage.address()
        if "val" not in splits:
            cause = "there is no validation split, so data.yaml names the originals for validation"
            result.problems.append(warning("no-validation", source, cause))
        if not result.pending and not any(TRAIN in each.splits for each in written):
            cause = "there is no sound training picture, so nothing was augmented"
            result.problems.append(InputError(cause, file=source, kind="nothing-done").problem)
        self._put_dataset_files(writer, writer.finalise(written, splits))

    def _put_dataset_files(self, writer: Writer, files: Mapping[str, bytes]) -> None:
        output, ledger = self.output, self.ledger
        there = {name: output.read(name) for name in files if output.stamp(name)}
        if ledger.dataset_files or not writer.made(output):  # else only the ledger was lost
            for name in (name for name in there if there[name] != files[name]):
                self._refuse_if_foreign(name)
        ledger.own_dataset_files(ledger.dataset_files | files.keys())
        # Lists first, so that data.yaml never names one that is not there yet.
        for name in reversed(list(files)):
            if there.get(name) != files[name]:
                output.put(name, files[name])
        delete_files(output, ledger.dataset_files - files.keys())
        ledger.own_dataset_files(set(files))
