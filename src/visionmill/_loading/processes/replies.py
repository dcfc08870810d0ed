"""What a worker answers with, in a form that costs the loader's process little to take in."""

from __future__ import annotations

import pickle
import traceback
from dataclasses import dataclass, field

from visionmill._loading.batch import Batch
from visionmill._loading.trace import Trace
from visionmill._runtime.errors import InputError, VisionmillError


@dataclass
class Failure:
    """An error with its cause, which pickling would drop."""

    error: BaseException
    cause: BaseException | None

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        cause = error.__cause__
        failure = cls(_sendable(error), cause and _sendable(cause))
        if failure.cause is not None:
            lines = "".join(traceback.format_exception(cause)).rstrip()
            failure.cause.add_note(f"In the worker process:\n{lines}")
        return failure

    def restored(self) -> BaseException:
        self.error.__cause__ = self.cause
        return self.error


@dataclass
class Reply:
    """warned: each warning's text, category, file and line."""

    batch: Batch | None = None
    failure: Failure | None = None
    traces: list[Trace] = field(default_factory=list)
    skipped: list[InputError] = field(default_factory=list)
    warned: list[tuple[str, type[Warning], str, int]] = field(default_factory=list)
    cache_is_full: bool = False


def _sendable(error: BaseException) -> BaseException:
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        return VisionmillError(repr(error), kind="unexpected")
    return copy
