"""Progress bars, which are drawn on standard error if that is a terminal."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from visionmill._cli import process


@contextlib.contextmanager
def stoppable(unit: str = "") -> Iterator[dict[str, Any]]:
    """The keywords that give a job a bar, and let Ctrl-C stop it cleanly."""
    with process.stop_on_signals() as stop, bar(unit) as on_progress:
        yield {"stop": stop, "on_progress": on_progress}


@contextlib.contextmanager
def bar(unit: str = "") -> Iterator[Callable[[int, int], None] | None]:
    """It is shown only while there is work. Give no unit where a job counts several things."""
    # Refreshing by itself takes a thread, and workers are forked.
    if (shown := _display(unit, "left", auto_refresh=False)) is None:
        yield None
        return
    task, drawn_at = shown.add_task(""), 0.0

    def update(done: int, total: int) -> None:
        nonlocal drawn_at
        if done == 0 < total:
            shown.reset(task, total=total)
            shown.start()
        elif 0 < done == total:
            shown.stop()
        shown.update(task, completed=done)
        if done < total and time.monotonic() - drawn_at > 0.2:
            shown.refresh()
            drawn_at = time.monotonic()

    try:
        yield update
    finally:
        shown.stop()


@contextlib.contextmanager
def training_bar() -> Iterator[dict[str, Any]]:
    """The keywords that give `train` a bar."""
    ending = "left, {task.fields[waiting]:.0%} waiting for data"
    if (
        shown := _display("steps", ending, refresh_per_second=2, speed_estimate_period=300)
    ) is None:
        yield {}
        return

    def update(step: int, steps: int) -> None:
        if not shown.tasks:
            shown.add_task("", total=steps, completed=step, waiting=0.0)
            shown.start()
        shown.update(shown.task_ids[0], completed=step)

    try:
        yield {
            "on_progress": update,
            "on_waiting": lambda share: shown.update(shown.task_ids[0], waiting=share),
        }
    finally:
        shown.stop()


def _display(unit: str, ending: str, **options: Any) -> Any:
    if not sys.stderr.isatty():
        return None
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        f"{unit or 'done'},",
        progress.TimeRemainingColumn(),
        ending,
        console=Console(file=sys.stderr),  # the real one: a running bar replaces sys.stderr
        transient=True,
        redirect_stdout=False,
        **options,
    )
