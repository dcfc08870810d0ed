"""Commands that train a detector and export it."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any

from typer import Argument, Option

import visionmill as vm
from visionmill._cli import process, report
from visionmill._cli.options import Debug, Json, reads_a_dataset

Run = Annotated[str, Argument(metavar="RUN", help="A folder for checkpoints and logs, or s3://.")]


def _flag(metavar: str, text: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=text)


@reads_a_dataset
def train(
    data: Annotated[str, Argument(metavar="DATA", help="A dataset with boxes.")],
    run: Run,
    steps: Annotated[int | None, _flag("N", "In all: by default 600, or 12 epochs.")] = None,
    epochs: Annotated[int | None, _flag("N", "In place of --steps.")] = None,
    size: Annotated[int | None, _flag("PIXELS", "The input's longer side; usually 320.")] = None,
    model: Annotated[
        str | None, _flag("NAME|PATH", "A timm backbone, or a Hugging Face detector.")
    ] = None,
    recipe: Annotated[str | None, _flag("NAME|FILE", "By default, detect.")] = None,
    batch_size: Annotated[int | None, _flag("N", "Pictures a step and process: 8.")] = None,
    seed: Annotated[int | None, _flag("N", "Another seed gives another run.")] = None,
    device: Annotated[str | None, _flag("auto|cpu|cuda|mps", "Where it trains.")] = None,
    config: Annotated[str | None, _flag("FILE", "Settings, in YAML.")] = None,
    overrides: Annotated[list[str] | None, _flag("a.b=c", "One setting.", "--set")] = None,
    tensorboard: Annotated[
        bool, Option("--tensorboard", help="Serve TensorBoard on loopback meanwhile.")
    ] = False,
    external: Annotated[str | None, _flag("FILE", "Run the commands that it names.")] = None,
    json: Json = False,
    debug: Debug = False,
    **reading: Any,
) -> int:
    """Train a detector. Run it again to go on from the newest checkpoint."""
    process.prepare()
    # Under torchrun every process gets the same result, and the first tells it.
    is_first = os.environ.get("RANK", "0") == "0" or "MASTER_ADDR" not in os.environ
    with contextlib.ExitStack() as held:
        stop = None if external else held.enter_context(process.stop_on_signals())
        on_progress = held.enter_context(_progress_bar()) if is_first and not external else None
        try:
            result: Any = vm.train(
                data, run, steps=steps, epochs=epochs, size=size, model=model, recipe=recipe,
                batch_size=batch_size, seed=seed, device=device, config=config,
                overrides=overrides or (), tensorboard=tensorboard, external=external, stop=stop,
                on_progress=on_progress, **reading,
            )  # fmt: skip
        except vm.VisionmillError as error:
            if is_first or debug:
                raise
            return report.fail(error, as_json=False)
    if external:
        summary = f"Trained to step {result.step}; the model is {result.model or result.checkpoint}"
        return report.finish(result, summary, json)
    if not is_first:
        return process.INTERRUPTED if result.pending else 0
    summary = f"{run} is at step {result.steps}."
    if result.metrics:
        summary += f" Its best is step {result.best_step}{_scores(result)}."
    status = report.finish(result, summary, json)
    if result.pending:
        report.say("Stopped early; run the same command to go on.")
    return process.INTERRUPTED if result.pending else status


def export(
    run: Run,
    model: Annotated[str, Argument(metavar="MODEL", help="A .onnx file, or a folder for one.")],
    checkpoint: Annotated[str, _flag("best|last|STEP", "Which to take.")] = "best",
    json: Json = False,
    debug: Debug = False,
) -> int:
    """Write a run's detector as an ONNX bundle for `predict`."""
    process.prepare()
    result = vm.export(run, model, checkpoint=checkpoint)
    summary = (
        f"{result.model} holds step {result.step}{_scores(result)}. "
        f"It differs from PyTorch by {result.difference:.1e} at most."
    )
    return report.finish(result, summary, json)


def _scores(result: Any) -> str:
    metrics: Mapping[str, float | None] = result.metrics
    if metrics.get("map") is None:
        return ""
    return f": mAP {metrics['map']:.3f} and mAP50 {metrics['map50']:.3f} on {result.validated_on}"


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[int, int, float], None] | None]:
    ending = "left, {task.fields[waiting]:.0%} waiting for data"
    bar = report.new_bar("steps", ending, refresh_per_second=2, speed_estimate_period=300)
    if bar is None:
        yield None
        return

    def update(step: int, steps: int, waiting: float) -> None:
        if not bar.tasks:
            bar.add_task("", total=steps, completed=step, waiting=waiting)
            bar.start()
        bar.update(bar.task_ids[0], completed=step, waiting=waiting)

    try:
        yield update
    finally:
        bar.stop()


COMMANDS = (train, export)
