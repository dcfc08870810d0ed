"""One chunk, on a Ray worker."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import platform
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import ray
from ray import cloudpickle

from visionmill._runtime import executors
from visionmill._runtime.allocator import keep_freed_memory
from visionmill._runtime.cluster.paging import Volumes
from visionmill._runtime.cluster.parcel import unwrap
from visionmill._runtime.cluster.surroundings import Surroundings
from visionmill._runtime.errors import UsageError, VisionmillError

_WORKS_KEPT = 3  # one map may feed another
_OF_THE_NODE = ("no-credentials", "access-denied", "other-version", "not-shared", "cannot-send")
_works: dict[str, tuple[Surroundings, Callable[[Any], Any] | None]] = {}


class Reply(NamedTuple):
    results: list[Any]  # those before the error, if there is one
    error: Exception | None
    seconds: float


def run_chunk(token: str, parcel: Any, volumes: list[Any], items: bytes) -> bytes:
    """`volumes` holds a reference to a list of references, so that Ray fetches none unasked."""
    results, started = [], time.perf_counter()
    try:
        surroundings, work = _works.pop(token, None) or (pickle.loads(parcel)[0], None)
        with surroundings.entered(), _on_one_core():
            work = work or _opened(pickle.loads(parcel)[1], volumes[0])
            _works[token] = surroundings, work
            for oldest in list(_works)[:-_WORKS_KEPT]:
                del _works[oldest]
            started = time.perf_counter()
            for item in pickle.loads(items):
                results.append(work(item))
    except Exception as error:
        return bytes(cloudpickle.dumps(Reply(results, _for_the_driver(error), 0.0)))
    return bytes(cloudpickle.dumps(Reply(results, None, time.perf_counter() - started)))


def _opened(content: bytes, volumes: Any) -> Callable[[Any], Any]:
    references = functools.cache(lambda: ray.get(volumes))
    fetch = functools.lru_cache(4)(lambda number: ray.get(references()[number]))
    keep_freed_memory()
    try:
        work: Callable[[Any], Any] = unwrap(content, Volumes(fetch))
    except ImportError as error:
        cause = f"it cannot import '{error.name}', which this job needs; install that on every node"
        raise UsageError(cause, kind="cannot-send") from error
    return work


@contextlib.contextmanager
def _on_one_core() -> Iterator[None]:
    """Ray runs a worker for each core."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    import cv2

    threads = cv2.getNumThreads()
    cv2.setNumThreads(0)
    limit = executors.CORE_LIMIT.set(1)
    try:
        yield
    finally:
        executors.CORE_LIMIT.reset(limit)
        if threads > 1:
            cv2.setNumThreads(threads)


def _for_the_driver(error: Exception) -> Exception:
    where = f"on the Ray node {platform.node()}"
    trace = f"Raised {where}:\n{''.join(traceback.format_exception(error))}"
    if isinstance(error, VisionmillError) and error.kind in _OF_THE_NODE:
        error = type(error)(f"{where}: {error.cause}", file=error.file, kind=error.kind)
    try:
        pickle.loads(cloudpickle.dumps(error))
    except Exception:
        error = RuntimeError(repr(error))
    error.add_note(trace)
    return error
