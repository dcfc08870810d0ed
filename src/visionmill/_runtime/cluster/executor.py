"""An ordered `map` on Ray's tasks, in chunks that it sizes by how long they take."""

from __future__ import annotations

import contextlib
import functools
import itertools
import pickle
import queue
import secrets
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent import futures
from typing import Any, NamedTuple

import numpy as np
import ray

from visionmill._runtime.cluster.connection import check_address, connect
from visionmill._runtime.cluster.paging import VolumeWriter
from visionmill._runtime.cluster.parcel import wrap
from visionmill._runtime.cluster.surroundings import Surroundings
from visionmill._runtime.cluster.worker import Reply, run_chunk
from visionmill._runtime.errors import UsageError, VisionmillError
from visionmill._runtime.executors import Item, Result

_SECONDS_A_CHUNK = 0.5
_MOST_ITEMS, _MOST_REPLY_BYTES = 1024, 1 << 20
_MOST_GROWTH = 4
# Chunks that are sent and not done, for each worker; and those whose results are not yet taken.
_SENT_PER_WORKER, _HELD_PER_WORKER = 2, 8
_RETRIES = 5
_SECONDS_BETWEEN_COUNTS, _SECONDS_TO_CANCEL = 5.0, 60.0


class _Chunk(NamedTuple):
    reference: Any
    reply: futures.Future[bytes]


class OnRay:
    """Ray is joined or started by the first `map` that has items, so an idle rerun needs none."""

    is_cluster = True

    def __init__(self, address: str | None, workers: int | None, gpu: bool) -> None:
        check_address(address)
        self._address, self._workers, self._gpu = address, workers, gpu
        self._counted, self._count = -_SECONDS_BETWEEN_COUNTS, 1

    def map(
        self, work: Callable[[Item], Result], items: Iterable[Item]
    ) -> Generator[Result, None, None]:
        items = iter(items)
        if first := list(itertools.islice(items, 1)):
            is_local = connect(self._address, self._workers)
            if is_local and self._gpu and not ray.cluster_resources().get("GPU"):
                raise UsageError("Ray finds no GPU on this machine", kind="no-device")
            send = self._sender(work, Surroundings.here(with_home=is_local))
            try:
                yield from self._in_order(send, itertools.chain(first, items), is_local)
            except ray.exceptions.RayError as error:
                raise _explained(error) from error

    def _sender(self, work: Any, surroundings: Surroundings) -> Callable[[bytes], Any]:
        volumes = VolumeWriter(_stored)
        parcel = _stored(pickle.dumps((surroundings, wrap(work, volumes))))
        # Without max_calls, a worker with a GPU would end after each task, and load its model anew.
        task = ray.remote(num_cpus=1, num_gpus=int(self._gpu), max_retries=_RETRIES, max_calls=0)
        return functools.partial(
            task(run_chunk).remote, secrets.token_hex(8), parcel, [ray.put(volumes.close())]
        )

    def _in_order(
        self, send: Callable[[bytes], Any], items: Iterator[Any], is_local: bool
    ) -> Iterator[Any]:
        held: deque[_Chunk] = deque()
        ended: queue.SimpleQueue[object] = queue.SimpleQueue()
        sent, size = 0, 1
        try:
            while True:
                workers = self._count_workers()
                is_limited = self._workers and not (is_local and workers <= self._workers)
                most = self._workers if is_limited and self._workers else workers * _SENT_PER_WORKER
                for _ in range(ended.qsize()):
                    ended.get()
                    sent -= 1
                while sent < most and len(held) < workers * _HELD_PER_WORKER:
                    if not (chunk := list(itertools.islice(items, size))):
                        break
                    reference = send(wrap(chunk))
                    # A future fetches its result at once, so a node that dies later cannot lose it.
                    held.append(_Chunk(reference, reference.future()))
                    held[-1].reply.add_done_callback(ended.put)
                    sent += 1
                if not held and not sent:
                    return
                if held and held[0].reply.done():
                    content = held.popleft().reply.result()
                    reply: Reply = pickle.loads(content)
                    yield from reply.results
                    if reply.error:
                        raise reply.error
                    size = _next_size(reply, len(content))
                else:
                    with contextlib.suppress(queue.Empty):
                        ended.get(timeout=_SECONDS_BETWEEN_COUNTS)
                        sent -= 1
        finally:
            _cancel([chunk for chunk in held if not chunk.reply.done()])

    def _count_workers(self) -> int:
        """Nodes come and go. With none, what is sent tells an autoscaler to add some."""
        if time.monotonic() - self._counted > _SECONDS_BETWEEN_COUNTS:
            self._counted = time.monotonic()
            self._count = max(1, int(ray.cluster_resources().get("GPU" if self._gpu else "CPU", 0)))
        return self._count


def _stored(content: bytes) -> Any:
    return ray.put(np.frombuffer(content, np.uint8))  # a node's workers share one copy of an array


def _next_size(reply: Reply, length: int) -> int:
    growth = min(_SECONDS_A_CHUNK / (reply.seconds + 1e-9), _MOST_REPLY_BYTES / length)
    return max(1, min(_MOST_ITEMS, int(len(reply.results) * min(growth, _MOST_GROWTH))))


def _cancel(chunks: list[_Chunk]) -> None:
    if ray.is_initialized():
        for chunk in chunks:
            ray.cancel(chunk.reference)
        futures.wait([chunk.reply for chunk in chunks], _SECONDS_TO_CANCEL)


def _explained(error: Exception) -> VisionmillError:
    if "No module named" in str(error) or "import" in str(error).rpartition("\n")[2]:
        cause = "a Ray worker cannot import visionmill; install the same version on every node"
        return UsageError(cause, kind="cannot-send")
    cause = (
        f"Ray lost a chunk for good ({type(error).__name__}), perhaps for lack of memory; what is "
        "done is kept, so run again, with fewer workers"
    )
    return VisionmillError(cause, kind="worker-lost")
