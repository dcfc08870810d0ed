"""Where a pair's files go in an output."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from visionmill._formats.base import Entry, NamePattern
from visionmill._formats.pairs import chairs
from visionmill._formats.pairs.reader import PairReader
from visionmill._formats.writing import Output, Target, Writer, Written
from visionmill._formats.writing.fitting import Holds
from visionmill._runtime.storage import Content, Storage


class PairWriter(Writer):
    """It names the files of a reader's shots. `PairMaker` gives their content."""

    holds = Holds(())
    collects = True  # so that FlyingChairs' list is withdrawn before it could become untrue

    def __init__(self, reader: PairReader) -> None:
        super().__init__(Target(reader.format, reader.catalogue, reader.entries, True))
        self._shots, self._spare = reader.shots, reader.spare_files
        is_chairs = reader.format == "flying-chairs"
        self._split_list = (reader.split_list or chairs.SPLIT_LIST) if is_chairs else None

    def patterns(self, entry: Entry) -> tuple[NamePattern, ...]:
        """Labels, the filler, then each rendering's pictures."""
        pairs = self._shots[entry.key]
        patterns = [file.pattern for file in pairs[0].labels] + [*filter(None, [pairs[0].filler])]
        return *patterns, *(file.pattern for pair in pairs for file in pair.pictures.values())

    @property
    def dataset_files(self) -> Collection[str]:
        return [self._split_list] if self._split_list else []

    def finalise(self, written: Sequence[Written], output: Storage) -> Mapping[str, Content]:
        if not self._split_list:
            return {}
        stems = {w.patterns[0][0] + tag: w.splits[0] for w in written for tag in w.tags}
        return {self._split_list: chairs.encode_split_list(stems)}

    def remarks(self) -> list[tuple[str, str]]:
        if not self._spare:
            return []
        cause = (
            f"{len(self._spare):,} file(s), such as '{self._spare[0]}', are not the pictures, "
            f"truth or calibration of {self.target.format} pairs, and are not in the output"
        )
        return [("lost", cause)]

    def _usual_files(self, stem: str, extension: str, entry: Entry) -> tuple[str, ...]:
        raise NotImplementedError("pairs are written only in the layout that they came in")

    def encode(self, output: Output) -> tuple[bytes, ...]:
        raise NotImplementedError("an `Output` has one picture; see `PairProduction.files`")
