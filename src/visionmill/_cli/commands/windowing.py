"""The `windows` command."""

import os
from typing import Annotated, Any

from typer import Argument, Option

import visionmill as vm
from visionmill._cli import process, report
from visionmill._cli.options import Address, Debug, Executor, Json, Output, Strict, Workers


def _of_frames(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel="Frames")


def _of_people(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel="People")


def windows(
    src: Annotated[
        str, Argument(metavar="SRC", help="A video, or a folder of videos or numbered frames.")
    ],
    out: Output,
    past: Annotated[
        str, Option(metavar="0,-N,...", help="Offsets, in frames or as -0.5s.")
    ] = "0,-5,-10,-15,-20",
    future: Annotated[str, Option(metavar="N", help="The target's offset, or as 1.5s.")] = "15",
    stride: Annotated[int, Option(help="Frames from one window to the next.")] = 2,
    sigma: Annotated[float, Option(help="Of the target's Gaussians, in pixels.")] = 16.0,
    size: Annotated[str, _of_frames("PIXELS|WxH", "What they are stretched to.")] = "320",
    decoded: Annotated[
        bool, Option("--decoded", help="Store pixels, not JPEG.", rich_help_panel="Frames")
    ] = False,
    fps: Annotated[float | None, _of_frames("RATE", "Resample by time to this rate.")] = None,
    source_fps: Annotated[float | None, _of_frames("RATE", "Theirs, if it is unknown.")] = None,
    max_frames: Annotated[int | None, _of_frames("N", "The most from each clip.")] = None,
    people: Annotated[str | None, _of_people("A,B", "Their classes: person, pedestrian.")] = None,
    format: Annotated[str | None, _of_people("NAME", "Their labels', if it is in doubt.")] = None,
    min_seen: Annotated[
        int | None, _of_people("N", "Past frames that one track must be in: 3. 0 keeps all.")
    ] = None,
    gate: Annotated[float, _of_people("PIXELS", "A track's reach, at 320 x 320.")] = 50.0,
    detector: Annotated[
        str | None, _of_people("MODEL", "An ONNX file, or a Hugging Face name or folder.")
    ] = None,
    score: Annotated[float, _of_people("SHARE", "The least that is kept.")] = 0.25,
    nms: Annotated[float, _of_people("SHARE", "The most IoU between two; 1 keeps all.")] = 0.45,
    classes: Annotated[str | None, _of_people("FILE", "The model's class names.")] = None,
    layout: Annotated[str | None, _of_people("NAME", "Its family, if it cannot be told.")] = None,
    input_size: Annotated[int | None, _of_people("PIXELS", "If it leaves that open.")] = None,
    device: Annotated[str, _of_people("auto|cpu|cuda", "Where it runs.")] = "auto",
    strict: Strict = False,
    prune: Annotated[bool, Option("--prune", help="Remove clips that SRC lacks.")] = False,
    workers: Workers = None,
    executor: Executor = "auto",
    address: Address = None,
    json: Json = False,
    debug: Debug = False,
) -> int:
    """Cut clips into windows of past frames and a future one, with their people."""
    # Arrow's own allocator would take 30 MB more, and not use what the frames have freed.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    process.prepare()
    with process.stop_on_signals() as stop, report.progress_bar() as on_progress:
        result = vm.windows(
            src, out, past=past, future=future, stride=stride, size=size, sigma=sigma,
            decoded=decoded, fps=fps, source_fps=source_fps, max_frames=max_frames, people=people,
            min_seen=min_seen, gate=gate, detector=detector, score=score, nms=nms, classes=classes,
            layout=layout, input_size=input_size, device=device, strict=strict, prune=prune,
            workers=workers, executor=executor, address=address, format=format, stop=stop,
            on_progress=on_progress,
        )  # fmt: skip
    lines, count = [f"{report.tally(result)}."], report.count
    if result.windows:
        lines.append(
            f"{out} holds {count(result.windows, 'window')} of {count(result.frames, 'frame')}, "
            f"with {count(result.tracks, 'track')}, in {result.bytes / 1e6:,.1f} MB."
        )
    if result.unseen:
        lines.append(
            f"{count(result.unseen, 'window')} showed nobody for long enough (--min-seen)."
        )
    return report.finish_writing(result, "\n".join(lines), json)


COMMANDS = (windows,)
