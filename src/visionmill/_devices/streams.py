"""Getting work to a device and results to their user. Only a GPU needs more than a plain call."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from visionmill._runtime.arrays import Array

_on_mps = threading.RLock()


def torch_type(dtype: np.dtype[Any]) -> Any:
    return getattr(torch, dtype.name)


class Streams:
    """Any thread may use it.

    is_one_at_a_time: torch's MPS ends the process when two threads give it work at once.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._is_cuda = device, device.type == "cuda"
        self.is_one_at_a_time = device.type == "mps"
        self._last_mark: Any = None
        if self._is_cuda:
            self._side, self._coding = torch.cuda.Stream(device), torch.cuda.Stream(device)

    def working(self) -> contextlib.AbstractContextManager[Any]:
        """Within this, work goes to a side stream, and overlaps with a trainer's."""
        stack = contextlib.ExitStack()
        if self.is_one_at_a_time:
            stack.enter_context(_on_mps)
        if self._is_cuda:
            stack.enter_context(torch.cuda.device(self._device))  # Triton launches on the current
            stack.enter_context(torch.cuda.stream(self._side))
        return stack

    def staging(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Tensor:
        """Host memory to send from. torch reuses a pinned block only once its copy is over."""
        return torch.empty(shape, dtype=torch_type(dtype), device="cpu", pin_memory=self._is_cuda)

    def send(self, array: Array) -> Tensor:
        """A contiguous copy on the device. The host does not wait for it."""
        staged = self.staging(array.shape, array.dtype)
        staged.numpy()[...] = array
        return staged.to(self._device, non_blocking=self._is_cuda)

    def decoded(self, decode: Callable[[], list[Tensor | None]]) -> list[Tensor | None]:
        """nvJPEG writes on a stream of its own, without waiting for the caller's.

        So its outputs come from the memory of a stream that runs no kernels, and go back there
        only once the side stream has read them.
        """
        if not self._is_cuda:
            return decode()
        self._coding.synchronize()  # idle, unless torch's pool gave it to someone else too
        with torch.cuda.stream(self._coding):
            pictures = decode()
        self._side.wait_stream(self._coding)
        for picture in pictures:
            if picture is not None:
                picture.record_stream(self._side)
        return pictures

    def encoded(self, encode: Callable[[], list[bytes]]) -> list[bytes]:
        """As in `decoded`: a block of the side stream may still await another thread's kernel."""
        if not self._is_cuda:
            return encode()
        self._side.synchronize()
        with torch.cuda.stream(self._coding):
            return encode()

    def mark(self) -> Any:
        """The end of the work given so far. The host stays at most one mark ahead of the device."""
        if not self._is_cuda:
            return None
        mark = self._side.record_event(torch.cuda.Event(blocking=True))
        before, self._last_mark = self._last_mark, mark
        if before is not None:
            before.synchronize()
        return mark

    def hand_over(self, tensors: Iterable[Tensor], mark: Any) -> None:
        """To the calling thread's current stream. The host does not wait."""
        if self._is_cuda:
            current = torch.cuda.current_stream(self._device)
            current.wait_event(mark)
            # Or their memory would go to a later batch while the model still reads them.
            for tensor in tensors:
                tensor.record_stream(current)
