"""Writing predictions as a dataset, which never mixes two models' or replaces real labels."""

from __future__ import annotations

from dataclasses import dataclass

from visionmill._formats.base import Reader
from visionmill._jobs.arguments import Controls
from visionmill._jobs.convert.copying import Copying
from visionmill._jobs.output.ledger import Ledger, Record
from visionmill._jobs.output.leftovers import delete_files
from visionmill._jobs.results import DatasetResult
from visionmill._runtime.errors import UsageError
from visionmill._runtime.executors import Executor
from visionmill._runtime.storage import STATE_FOLDER, Storage, open_storage
from visionmill._scenes.files import Path

_MARK = f"{STATE_FOLDER}/predictions"


@dataclass(kw_only=True)
class PredictResult(DatasetResult):
    """`windows` counts a scene's, `blank` ones among them."""

    device: str
    windows: int = 0
    blank: int = 0


@dataclass
class Writing:
    out: Path
    copying: Copying
    result: PredictResult
    controls: Controls

    def check(self) -> None:
        output = open_storage(self.out)
        if output.kind() == "folder" and not output.stamp(_MARK) and Ledger(output).records:
            cause = "it holds a dataset whose labels are not predictions; choose another folder"
            raise UsageError(cause, file=output.address(), kind="foreign-file")

    def dataset(self, reader: Reader, executor: Executor) -> None:
        output, result = open_storage(self.out), self.result
        writer = self.copying.writer(reader)
        run = self.copying.run(output, executor, self.controls)
        with output.claim():
            if not output.stamp(_MARK):
                output.put(_MARK, b"")
            if run.ledger.format == self.copying.format:
                _drop_others(output, run.ledger, self.copying.digest(reader))
            done = self.copying.result(run, run.once(reader, writer), reader)
        done.classes, done.problems = result.classes, result.problems + done.problems
        vars(result).update(vars(done))


def _drop_others(output: Storage, ledger: Ledger, settings: str) -> None:
    """A run keeps the outputs of pictures that are gone or broken; another model's must go."""
    stale = [record for record in ledger.records.values() if record.settings not in ("", settings)]
    if stale:
        ledger.append([record._replace(settings="") for record in stale])
        delete_files(output, ledger.dataset_files)
        delete_files(output, (key for record in stale for key in record.files()))
        ledger.append([Record(record.key) for record in stale])
