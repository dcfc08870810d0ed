"""Where work runs. A job sees only `map`, so it is written once for every executor."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol, TypeVar

from visionmill._runtime.errors import UsageError, suggest, whole_number

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_WORKERS = 1024
# Enough queued work that one slow item does not idle the other workers.
_QUEUED_PER_WORKER = 8


class Executor(Protocol):
    def map(
        self, work: Callable[[Item], Result], items: Iterable[Item]
    ) -> Generator[Result, None, None]:
        """Results in the order of `items`, with a bounded number in flight.

        Closing the generator drops what is queued and waits for what is running.
        """


class Serial:
    def map(
        self, work: Callable[[Item], Result], items: Iterable[Item]
    ) -> Generator[Result, None, None]:
        for item in items:
            yield work(item)


class Threads:
    def __init__(self, workers: int) -> None:
        self._workers = workers

    def map(
        self, work: Callable[[Item], Result], items: Iterable[Item]
    ) -> Generator[Result, None, None]:
        pool = ThreadPoolExecutor(self._workers, thread_name_prefix="visionmill")
        in_flight: deque[Future[Result]] = deque()
        try:
            for item in items:
                in_flight.append(pool.submit(work, item))
                if len(in_flight) >= self._workers * _QUEUED_PER_WORKER:
                    yield in_flight.popleft().result()
            while in_flight:
                yield in_flight.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def usable_cores() -> int:
    """Cores that this process may use, within a container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        with open("/sys/fs/cgroup/cpu.max") as limit:
            quota, period = map(int, limit.read().split())
    except (OSError, ValueError):  # no cgroup, or a quota of "max"
        return cores or 1
    return max(1, min(cores or 1, -(-quota // period)))


def make_executor(name: str = "threads", workers: int | None = None) -> Executor:
    if name != "threads":
        raise UsageError(f"there is no executor '{name}'; {suggest(name, ['threads'])}")
    workers = (
        usable_cores() if workers is None else whole_number("workers", workers, 0, MAX_WORKERS)
    )
    return Threads(workers) if workers > 1 else Serial()
