"""Other programs, run so that nothing of them outlives us."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO


@contextlib.contextmanager
def child(
    command: Sequence[str],
    output: IO[bytes],
    *,
    folder: str | os.PathLike[str] | None = None,
    environment: Mapping[str, str] | None = None,
) -> Iterator[subprocess.Popen[bytes]]:
    """Its status is the command's, or 128 plus the signal that ended it. No shell is involved."""
    process = subprocess.Popen(
        [sys.executable, "-P", str(Path(__file__).with_name("minder.py")), *command],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=subprocess.STDOUT,
        cwd=folder,
        env={**os.environ, **(environment or {})},
        start_new_session=True,  # so that a signal to our whole group spares the minder
    )
    try:
        yield process
    finally:
        assert process.stdin
        with contextlib.suppress(OSError), process.stdin:
            process.stdin.write(b"\n")
        process.wait()


def last_lines(path: Path, count: int = 10) -> str:
    """The end of what a child wrote, for a message."""
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 4000))
        return "\n".join(file.read().decode(errors="replace").strip().splitlines()[-count:])
