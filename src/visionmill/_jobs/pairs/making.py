"""A pass over pairs: the usual survey and ledger, with several pictures to an output."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from visionmill._formats.pairs.reader import PairReader
from visionmill._jobs.output.making import Maker, Outcome, Work
from visionmill._jobs.output.run import Run, RunResult
from visionmill._jobs.pairs.variants import PairProduction
from visionmill._runtime.digest import digest
from visionmill._runtime.storage import LocalStorage


class PairMaker(Maker):
    reader: PairReader
    production: PairProduction

    def _make(self, work: Work, touched: list[int]) -> Outcome:
        entry, record, numbers = work.entry, work.record, work.numbers
        contents = self.reader.read(entry)
        if (content := digest(*contents)) != record.content:  # new, or edited since the survey
            record, numbers = record._replace(outputs=""), range(record.variants + 1)
        by_key = dict(zip(entry.files, contents, strict=True))
        made = zip(
            numbers, self.production.files(self.reader, entry.key, by_key, numbers), strict=True
        )
        outputs = self._matching_foreign_files(work, list(made)) if work.foreign else made
        pictures = sum(len(pair.pictures) for pair in self.reader.shots[entry.key])
        digests = dict(enumerate(record.outputs.split()))
        for number, files in outputs:
            touched.append(number)
            keys = record.files(number)
            # Every old picture goes first, so that none is ever seen with another's truth.
            for key in work.present.intersection(keys[-pictures:]):
                self.output.delete(key)
            for key, file in zip(keys, files, strict=True):
                self.output.put(key, file)
            digests[number] = digest(*files)
        finished = record._replace(
            content=content,
            picture=digest(contents[0]),
            outputs=" ".join(digests[number] for number in range(record.variants + 1)),
        )
        return Outcome(work, finished, [], bool(touched))


class PairRun(Run):
    def _in_full(self, *given: Any, **named: Any) -> RunResult:
        """Scenes that were emptied go, since readers pair the sorted lists of scenes' folders."""
        if not isinstance(self.output, LocalStorage):
            return super()._in_full(*given, **named)
        before = set(self._folders())
        try:
            return super()._in_full(*given, **named)
        finally:
            for folder in sorted(before.difference(self._folders()), reverse=True):
                with contextlib.suppress(OSError):  # it holds someone else's file
                    os.rmdir(os.path.join(self.output.root, folder))

    def _folders(self) -> Iterator[str]:
        records = self.ledger.records.values()
        for folder in {key.rpartition("/")[0] for record in records for key in record.files()}:
            while folder:
                yield folder
                folder = folder.rpartition("/")[0]

    def _work(self, maker: Maker, *others: Any, **named: Any) -> None:
        super()._work(PairMaker(**vars(maker)), *others, **named)
