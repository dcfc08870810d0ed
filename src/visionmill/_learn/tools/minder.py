"""Runs one command, and ends all that it started when it, or the process above, has ended.

This is a script: `python minder.py COMMAND...`. Anything on standard input, or its end, means
stop. Being a process of its own, it also acts when the process above was killed outright.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time

import psutil

GRACE_SECONDS = 5.0
CANNOT_START = 127
_POLL_SECONDS = 0.05
_PR_SET_CHILD_SUBREAPER = 36


def _mind(command: list[str]) -> int:
    parent, stop = os.getppid(), threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    if sys.platform == "linux":  # orphans, daemons too, become our children and not init's
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    threading.Thread(target=_await_word, args=(stop,), daemon=True).start()
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        print(f"cannot start {command[0]}: {error.strerror}", file=sys.stderr)
        return CANNOT_START
    seen: set[psutil.Process] = set()
    # A fork of the parent may keep our input open after the parent has died.
    while child.poll() is None and os.getppid() == parent and not stop.is_set():
        time.sleep(_POLL_SECONDS)
        if sys.platform != "linux":
            seen = _living(seen)
    _end_all(seen)
    if sys.platform not in ("linux", "win32"):  # an orphan may have come and not been seen
        with contextlib.suppress(OSError):
            os.killpg(child.pid, signal.SIGKILL)
    status = child.wait()
    return 128 - status if status < 0 else status


def _await_word(stop: threading.Event) -> None:
    with contextlib.suppress(OSError):
        os.read(0, 1)
    stop.set()


def _end_all(seen: set[psutil.Process]) -> None:
    asked: set[psutil.Process] = set()
    deadline = time.monotonic() + GRACE_SECONDS
    # One that cannot be killed (another user's, or stuck in a driver) must not hold us for ever.
    while (seen := _living(seen)) and time.monotonic() < deadline + GRACE_SECONDS:
        for process in seen:
            with contextlib.suppress(psutil.Error):
                if time.monotonic() > deadline:
                    process.kill()
                elif process not in asked:
                    process.terminate()
        asked |= seen
        time.sleep(_POLL_SECONDS)


def _living(seen: set[psutil.Process]) -> set[psutil.Process]:
    found = set()
    for process in {*seen, *psutil.Process().children(recursive=True)}:
        with contextlib.suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.add(process)
    return found


if __name__ == "__main__":
    sys.exit(_mind(sys.argv[1:]))
