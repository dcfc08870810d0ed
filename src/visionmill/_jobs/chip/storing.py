"""Writing the chips as a dataset or a pack."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

from visionmill._formats.base import Reader, ReadOptions
from visionmill._formats.dataset import Dataset, open_reader
from visionmill._jobs.chip.extras import Extras, debug_chips, debug_name
from visionmill._jobs.chip.planning import WINDOWS_A_TASK
from visionmill._jobs.chip.reader import ChipReader, scene_name
from visionmill._jobs.convert.job import ConvertResult, Copying, Loss
from visionmill._jobs.output.dataset_files import DatasetFiles
from visionmill._jobs.output.leftovers import Leftovers
from visionmill._jobs.output.run import Run
from visionmill._runtime.digest import digest
from visionmill._runtime.executors import InChunks, make_executor
from visionmill._runtime.storage import UNSETTLED, Storage
from visionmill._scenes.chip_record import CHIP_RECORD, ChipRecord
from visionmill._scenes.statistics import STATISTICS_FILE, Statistics


@dataclass
class Storing:
    output: Storage
    format: str
    prune: bool
    strict: bool
    workers: int | None
    executor: str
    address: str | None
    stop: threading.Event
    on_progress: Callable[[int, int], None] | None

    def as_dataset(self, reader: ChipReader, scenes: Collection[str]) -> ConvertResult:
        """`scenes` are the names of those that this run has cut."""
        copying = Copying(self.format)
        workforce = InChunks(
            make_executor(self.executor, self.workers, self.address), WINDOWS_A_TASK
        )
        run = Run(
            self.output, copying, workforce, prune=self.prune, strict=self.strict, stop=self.stop,
            on_progress=self.on_progress,
        )  # fmt: skip
        writer = copying.writer(reader)
        with self.output.claim():
            # A scene's windows of an earlier run would keep labels that are out of date, and
            # might lie across a split's border, so those go without being asked.
            moved = Leftovers(reader, self.output, run.ledger)
            moved.gone = [record for record in moved.gone if scene_name(record.key) in scenes]
            pruned = 0
            if moved.gone:
                dataset_files = DatasetFiles(self.output, run.ledger, writer)
                dataset_files.claim()
                dataset_files.withdraw()
                pruned = moved.prune(at_any_rate=True)
            done = run.once(reader, writer)
        totals = run.totals
        return ConvertResult(
            self.format, totals.pictures, totals.instances, reader.class_names(), totals.splits,
            [Loss(*each) for each in totals.lost.items()], done.processed, done.unchanged,
            done.skipped, done.pruned + pruned, done.pending, 0.0, done.problems,
        )  # fmt: skip

    def as_pack(self, reader: ChipReader) -> Any:
        from visionmill._jobs.pack.job import pack

        return pack(
            Dataset(reader, reader.entries), self.output.address(), workers=self.workers,
            strict=self.strict, executor=self.executor, address=self.address, stop=self.stop,
            on_progress=self.on_progress,
        )  # fmt: skip

    def add_extras(
        self,
        reader: Reader,
        record: ChipRecord,
        statistics: Statistics | None,
        debugged: Collection[str],
    ) -> None:
        """`debugged` are the splits that get debug chips."""
        stored = statistics.encode() if statistics else None
        wanted: dict[str, bytes | None] = {STATISTICS_FILE: stored} if stored else {}
        wanted[CHIP_RECORD] = record.encode()
        with self.output.claim():
            extras = Extras(self.output)
            extras.claim(wanted | dict.fromkeys(map(debug_name, debugged)))
            extras.put(CHIP_RECORD, digest(record.encode()), record.encode)
            if stored:
                extras.put(STATISTICS_FILE, digest(stored), lambda: stored)
            if not debugged:
                return
            written = open_reader(self.output.address(), ReadOptions(format=self.format))
            workforce = InChunks(
                make_executor(self.executor, self.workers, self.address), WINDOWS_A_TASK
            )
            for split in debugged:
                entries = [entry for entry in written.entries if split in entry.splits]
                facts: list[Any] = [reader.class_names(), sorted({*reader.stamps()})]
                facts += [
                    (entry.key, written.stamp(entry).replace(UNSETTLED, "")) for entry in entries
                ]
                extras.put_large(
                    debug_name(split),
                    digest(ascii(facts).encode()),
                    partial(debug_chips, written, entries),
                    workforce,
                )
