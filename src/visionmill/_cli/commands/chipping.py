"""The command that cuts large scenes into chips."""

from typing import Annotated, Any

from typer import Argument, Option

import visionmill as vm
from visionmill._cli import process, report
from visionmill._cli.options import (
    Address,
    Debug,
    Executor,
    Json,
    Output,
    Strict,
    Workers,
    reads_a_dataset,
)

_LABELS, _PIXELS, _WINDOWS, _SPLITS = "Labels", "Pixels", "Windows", "Validation"
Files = list[str] | None


def _option(metavar: str, text: str, panel: str) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel=panel)


def _flag(name: str, text: str, panel: str | None = None) -> Any:
    return Option(name, help=text, rich_help_panel=panel)


@reads_a_dataset
def chip(
    scenes: Annotated[
        list[str], Argument(metavar="SCENE...", help="GeoTIFF, VRT or picture files; or a dataset.")
    ],
    out: Output,
    to: Annotated[str, Option(metavar="FORMAT", help="yolo, coco, tfrecord, pack...")] = "yolo",
    labels: Annotated[Files, _option("FILE", "One for each scene; or a folder.", _LABELS)] = None,
    labels_crs: Annotated[
        str | None, _option("CRS|pixel|scene", "If the file's is wrong.", _LABELS)
    ] = None,
    class_property: Annotated[str | None, _option("NAME", "What holds the class.", _LABELS)] = None,
    classes: Annotated[str | None, _option("A,B,...", "All classes, in order.", _LABELS)] = None,
    layer: Annotated[str | None, _option("NAME", "A GeoPackage's layer.", _LABELS)] = None,
    buffer: Annotated[
        float | None, _option("PIXELS", "Points' and lines' radius.", _LABELS)
    ] = None,
    min_visible: Annotated[float, _option("SHARE", "Of a cut object, to keep it.", _LABELS)] = 0.25,
    blank_fragments: Annotated[
        bool, _flag("--blank-fragments", "Black out the rest.", _LABELS)
    ] = False,
    shapes: Annotated[bool, _flag("--shapes", "Keep outlines, not only boxes.", _LABELS)] = False,
    size: Annotated[int, _option("PIXELS", "A chip's side.", _WINDOWS)] = 300,
    windows: Annotated[str, _option("sliding|random", "How they are put.", _WINDOWS)] = "sliding",
    stride: Annotated[
        int | None, _option("PIXELS", "By default, by object size.", _WINDOWS)
    ] = None,
    per_object: Annotated[int, _option("N", "Random windows around each.", _WINDOWS)] = 1,
    negatives: Annotated[float | None, _option("RATIO", "Empty chips per other.", _WINDOWS)] = None,
    aoi: Annotated[Files, _option("FILE", "Polygons that chips must lie in.", _WINDOWS)] = None,
    seed: Annotated[int, _option("N", "For windows, negatives and blocks.", _WINDOWS)] = 0,
    bands: Annotated[str | None, _option("3,2,1", "Counted from 1.", _PIXELS)] = None,
    gsd: Annotated[float | None, _option("METRES", "Resample to this pixel.", _PIXELS)] = None,
    keep_depth: Annotated[bool, _flag("--keep-depth", "Do not go to 8 bits.", _PIXELS)] = False,
    statistics: Annotated[str | None, _option("FILE", "Those of an earlier run.", _PIXELS)] = None,
    picture: Annotated[str | None, _option("png|jpg|tif", "The chips' file type.", _PIXELS)] = None,
    val: Annotated[Files, _option("SCENE", "A validation scene.", _SPLITS)] = None,
    val_labels: Annotated[Files, _option("FILE", "One for each --val.", _SPLITS)] = None,
    val_aoi: Annotated[Files, _option("FILE", "As --aoi, for --val.", _SPLITS)] = None,
    val_share: Annotated[float | None, _option("SHARE", "Hold out blocks.", _SPLITS)] = None,
    block: Annotated[int | None, _option("PIXELS", "A block's least side.", _SPLITS)] = None,
    debug_chips: Annotated[
        bool, _flag("--debug-chips", "Zip the chips with labels drawn.")
    ] = False,
    strict: Strict = False,
    prune: Annotated[bool, _flag("--prune", "Remove the chips of scenes not named.")] = False,
    workers: Workers = None,
    executor: Executor = "auto",
    address: Address = None,
    json: Json = False,
    debug: Debug = False,
    **reading: Any,
) -> int:
    """Cut large scenes and their labels into chips for training."""
    process.prepare()
    try:
        numbers = None if bands is None else [int(band) for band in bands.split(",")]
    except ValueError:
        raise vm.UsageError(f"--bands takes numbers such as 3,2,1, not '{bands}'") from None
    with process.stop_on_signals() as stop, report.progress_bar() as on_progress:
        result = vm.chip(
            scenes, out, to=to, labels=labels or (), labels_crs=labels_crs, layer=layer,
            class_property=class_property, buffer=buffer, min_visible=min_visible, shapes=shapes,
            classes=classes and [name.strip() for name in classes.split(",")], size=size,
            blank_fragments=blank_fragments, windows=windows, stride=stride, per_object=per_object,
            negatives=negatives, aoi=aoi or (), seed=seed, bands=numbers, gsd=gsd, picture=picture,
            keep_depth=keep_depth, statistics=statistics, val=val or (), val_aoi=val_aoi or (),
            val_labels=val_labels or (), val_share=val_share, block=block, debug_chips=debug_chips,
            strict=strict, prune=prune, workers=workers, executor=executor, address=address,
            stop=stop, on_progress=on_progress, **reading,
        )  # fmt: skip
    count = report.count
    outside = f"{result.outside:,} outside the scene or area; " if result.outside else ""
    lines = [
        f"{report.tally(result).replace('Sources', 'Chips')}.",
        f"{count(result.scenes, 'scene')} with {count(result.objects, 'object')}; "
        f"{outside}{result.missed:,} in no chip; {count(result.blank, 'blank window')} left out.",
        f"{out} holds {count(result.chips, 'chip')} ({report.largest(result.splits)}) and "
        f"{count(result.instances, 'label')}, as {result.format}.",
        *(f"It has no place for {loss.what}: {loss.count:,}" for loss in result.lost),
    ]
    return report.finish_writing(result, "\n".join(lines), json)


COMMANDS = (chip,)
