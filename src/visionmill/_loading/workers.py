"""The threads, and the batch that they are at work on."""

from __future__ import annotations

import queue
import threading
from collections.abc import Sequence

from visionmill._devices.table import Refused
from visionmill._loading.batch import Batch
from visionmill._loading.collating import Collator
from visionmill._loading.forking import GATE
from visionmill._loading.making import Draw, Maker
from visionmill._loading.trace import Trace
from visionmill._runtime.errors import InputError


class Job:
    """One batch. Its rows are made by any threads, and the last of them finishes it.

    stand_ins: samples that tell how large a picture is, if the batch gets no picture of its own.
    """

    def __init__(
        self,
        draws: Sequence[Draw],
        stand_ins: Sequence[Draw],
        maker: Maker,
        collator: Collator,
        skip_bad: bool,
    ) -> None:
        self._draws, self._stand_ins, self._maker = draws, stand_ins, maker
        self._collator, self._skip_bad = collator, skip_bad
        self.traces: list[Trace] = []
        self.skipped: list[InputError] = []
        self.is_cancelled = False
        self.tasks = range(max(1, len(draws)))
        self.done = threading.Event()
        self._errors: dict[int, BaseException] = {}
        self._batch: Batch | None = None
        self._left = len(self.tasks)
        self._lock = threading.Lock()

    def run(self, row: int) -> None:
        if self.is_cancelled:
            return
        trace = self._make(row)
        with self._lock:
            self._left -= 1
            if self._left:
                return
        if not self._collator.finishes_in_the_loop:
            self._complete()
        trace.watch.switch("collate")
        self.done.set()

    def result(self) -> Batch:
        """The batch, or the error of its first row that failed."""
        if self._batch is None:
            # Kept here, its traceback would hold the loader and its threads in a cycle.
            raise self._errors.pop(min(self._errors))
        return self._batch

    def hand_over(self) -> Batch:
        """The result, ready for use in this thread."""
        if self._collator.finishes_in_the_loop:
            self._complete()
        batch = self.result()
        self._collator.hand_over()
        return batch

    def is_stale(self) -> bool:
        return bool(self._errors) or any(map(self._maker.is_stale, self.traces))

    def _make(self, row: int) -> Trace:
        trace = Trace()
        self.traces.append(trace)
        try:
            if self._draws:
                sample, plan = self._maker(self._draws[row], trace)
                trace.watch.switch("collate")
                self._collator.put(row, sample, plan)
        except BaseException as error:  # whatever it is, the caller must not wait for ever
            self._fail(row, error)
        trace.watch.switch("collate")
        return trace

    def _complete(self) -> None:
        try:
            while not self._finishes():
                self._collator, self._errors = self._collator.anew(), {}
                self.traces = []
                for again in self.tasks:
                    self._make(again)
        except BaseException as error:
            self._fail(-1, error)

    def _finishes(self) -> bool:
        try:
            self._finish()
        except Refused:  # the CPU decodes those files from now on, or says what is wrong with them
            return False
        return True

    def _fail(self, row: int, error: BaseException) -> None:
        self._errors[row] = error
        if isinstance(error, KeyboardInterrupt):  # only without workers
            raise error

    def _finish(self) -> None:
        errors = [self._errors[row] for row in sorted(self._errors)]
        bad = [error for error in errors if self._skip_bad and isinstance(error, InputError)]
        self._errors = {row: error for row, error in self._errors.items() if error not in bad}
        if self._errors:
            return
        self.skipped = bad
        if self._collator.is_empty:
            self._find_a_model()
        self._batch = self._collator.finish(self._stand_ins[0].epoch)

    def _find_a_model(self) -> None:
        for tries, draw in enumerate(self._stand_ins, 1):
            try:
                self._collator.model_on(self._maker(draw, Trace())[0])
                return
            except InputError:
                if tries == len(self._stand_ins):
                    raise


class Workers:
    """Threads that take rows in the order given. They hold no reference to their loader."""

    def __init__(self, count: int) -> None:
        self._tasks: queue.SimpleQueue[tuple[Job, int] | None] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=self._serve, name=f"visionmill-loader-{number}", daemon=True)
            for number in range(count)
        ]
        self._is_stopping = False
        for thread in self._threads:
            thread.start()

    def submit(self, job: Job) -> None:
        for row in job.tasks:
            if self._threads:
                self._tasks.put((job, row))
            else:
                job.run(row)

    def stop(self) -> None:
        """Wait only for the rows that are under way."""
        self._is_stopping = True
        for _ in self._threads:
            self._tasks.put(None)
        # A worker that collects its own loader may hold a lock that the others are waiting for.
        if threading.current_thread() not in self._threads:
            for thread in self._threads:
                thread.join()

    def _serve(self) -> None:
        with GATE.worker() as busy:
            while (task := self._tasks.get()) and not self._is_stopping:
                GATE.wait()
                with busy:
                    task[0].run(task[1])
                    del task  # or an idle thread would keep the batch's memory
