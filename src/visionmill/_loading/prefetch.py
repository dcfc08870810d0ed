"""Keeping the next few batches under way, across the end of an epoch too."""

from __future__ import annotations

import collections
import os
import weakref
from dataclasses import dataclass

from visionmill._loading.batch import Shape
from visionmill._loading.making import Draw, Maker
from visionmill._loading.memory import Blocks, accustom_allocator
from visionmill._loading.order import Order, Position, Steps
from visionmill._loading.workers import Job, Workers
from visionmill._runtime.arrays import Array
from visionmill._runtime.errors import UsageError

_STAND_INS = 64
_LOOK_UP_AFTER = 0.1  # seconds
_BATCHES_WITH_THE_CALLER = 2


@dataclass
class _Ahead:
    at: Position
    job: Job
    may_be_stale: bool = False


class Prefetcher:
    """A batch is a function of its position and the seed. Only `close` is for other threads."""

    def __init__(
        self,
        maker: Maker,
        order: Order,
        steps: Steps,
        shape: Shape,
        *,
        seed: int,
        workers: int,
        depth: int,
        skip_bad: bool,
    ) -> None:
        self._maker, self._order, self._steps, self._shape = maker, order, steps, shape
        self.seed, self._worker_count, self._skip_bad = seed, workers, skip_bad
        self._depth = depth if workers else 0
        self._blocks = Blocks(self._depth + _BATCHES_WITH_THE_CALLER)
        self._ahead: collections.deque[_Ahead] = collections.deque()
        self._epoch_order: tuple[tuple[int, int, int], Array] | None = None
        self._workers: Workers | None = None
        self._process = os.getpid()
        self._is_closed = False

    def take(self, at: Position) -> Job:
        """The finished job for a position. Those that follow it are started first."""
        self._notice_a_fork()
        self._is_closed = False
        if self._ahead and self._ahead[0].at != at:
            self.discard()
        while len(self._ahead) <= self._depth:
            following = self._steps.after(self._ahead[-1].at) if self._ahead else at
            self._ahead.append(_Ahead(following, self._start(following)))
        first = self._ahead[0]
        self._wait_for(first.job)
        if first.may_be_stale and first.job.is_stale():
            first.job, first.may_be_stale = self._start(at), False
            self._wait_for(first.job)
        return self._ahead.popleft().job

    def ready(self) -> Job | None:
        """The job that `take` will give next, if that is finished and known."""
        first = self._ahead[0] if self._ahead else None
        return first.job if first and first.job.done.is_set() else None

    def doubt(self) -> None:
        """Files may have been edited since the waiting batches were made: look before use."""
        for ahead in self._ahead:
            ahead.may_be_stale = True

    def discard(self) -> None:
        while self._ahead:
            self._ahead.pop().job.is_cancelled = True

    def close(self) -> None:
        self._notice_a_fork()
        self._is_closed = True
        self.discard()
        if self._workers is not None:
            self._stop_workers()
        self._workers = self._epoch_order = None
        self._blocks.release()

    def _wait_for(self, job: Job) -> None:
        """In short waits, which Ctrl-C also ends on Windows."""
        while not (job.done.wait(_LOOK_UP_AFTER) or self._is_closed):
            pass
        if self._is_closed:  # by a signal's handler, or by another thread
            raise UsageError("the loader was closed while its loop waited for a batch")

    def _start(self, at: Position) -> Job:
        if self._workers is None:
            accustom_allocator()
            self._workers = Workers(self._worker_count)
            self._stop_workers = weakref.finalize(self, self._workers.stop)
        order, pool = self._order_at(at), self._order.pool
        self._maker.fetcher.collection.expect(order[at.used :], self._steps.group)
        draws = [self._draw(int(order[place]), place, at) for place in self._steps.places(at)]
        spread = pool[:: max(1, len(pool) // _STAND_INS)].tolist()
        stand_ins = [Draw(index, self.seed, at.epoch, 0) for index in spread]
        collator = self._maker.collator(self._steps.rows(at), self._shape, self._blocks)
        job = Job(draws, stand_ins, self._maker, collator, self._skip_bad)
        self._workers.submit(job)
        return job

    def _draw(self, index: int, place: int, at: Position) -> Draw:
        """Samples that share a key, and repeats of one sample, must not share a draw."""
        variant = place if self._order.repeats else self._maker.variant_of(index)
        return Draw(index, self.seed, at.epoch, variant)

    def _order_at(self, at: Position) -> Array:
        name = self.seed, at.epoch, at.group
        if self._epoch_order is None or self._epoch_order[0] != name:
            self._epoch_order = name, self._order.of_epoch(*name)
        return self._epoch_order[1]

    def _notice_a_fork(self) -> None:
        """A forked child has the parent's queue but none of its threads."""
        if self._process != os.getpid():
            self._process = os.getpid()
            if self._workers is not None:
                self._stop_workers.detach()
            self._workers = None
            self._ahead.clear()
            if cache := self._maker.fetcher.cache:
                cache.after_fork()
