"""Proof that the last pass left nothing to do, so that an idle rerun need not read the ledger.

It is only a cache: if it is missing, unreadable or out of date, the pass is made in full.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Sequence

from visionmill._formats.base import Reader, Writer
from visionmill._jobs.augment.survey import Listing
from visionmill._jobs.augment.variants import Settings
from visionmill._jobs.ledger import Record, ledger_stamp
from visionmill._runtime.digest import digest
from visionmill._runtime.errors import InputError, Problem
from visionmill._runtime.storage import STATE_FOLDER, UNSETTLED, Storage

_KEY = f"{STATE_FOLDER}/receipt.json"


class Receipt:
    def __init__(
        self,
        reader: Reader,
        writer: Writer,
        stamps: Sequence[str],
        settings: Settings,
        output: Storage,
    ) -> None:
        self._writer = writer
        self._output = output
        all_stamps = "\n".join(stamps)
        self._is_settled = UNSETTLED not in all_stamps
        asked = settings.digest(reader), settings.variants, reader.class_names
        self._inputs = _digest(
            ascii((asked, reader.storage.address(), output.address())),
            "\0".join([part for entry in reader.entries for part in (*entry.files, *entry.splits)]),
            all_stamps,
        )

    def look_up(self) -> tuple[int, list[Problem]] | None:
        """That pass's count of pictures and its own warnings, if all is as it left it."""
        try:
            stored = json.loads(self._output.read(_KEY))
            if stored["state"] != self._state() or any(
                _digest("/".join(self._output.names(folder))) != listed
                for folder, listed in stored["folders"].items()
            ):
                return None
            return stored["pictures"], [Problem(*row) for row in stored["problems"]]
        except (InputError, ValueError, LookupError, TypeError, AttributeError):
            return None

    def issue(self, records: Iterable[Record], pictures: int, problems: Sequence[Problem]) -> None:
        if not self._is_settled:
            return
        # Listed afresh, in case a file was deleted while the pass ran.
        listing = Listing(self._output)
        if all(map(listing.has_all, records)):
            stored = {
                "state": self._state(),
                "folders": {f: _digest("/".join(names)) for f, names in listing.folders.items()},
                "pictures": pictures,
                "problems": [dataclasses.astuple(problem) for problem in problems],
            }
            self._output.put(_KEY, json.dumps(stored).encode())

    def _state(self) -> str:
        output, names = self._output, self._writer.dataset_files
        files = [output.read(name) if output.stamp(name) else b"" for name in names]
        return digest(self._inputs.encode(), ledger_stamp(output).encode(), *files)


def _digest(*texts: str) -> str:
    return digest(*(text.encode(errors="surrogatepass") for text in texts))
