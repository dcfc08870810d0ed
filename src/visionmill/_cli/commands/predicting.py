"""Commands that run and score a detector."""

from typing import Annotated, Any

from typer import Argument, Option

import visionmill as vm
from visionmill._cli import process, report
from visionmill._cli.options import Address, Debug, Executor, Json, Prune, Strict, reads_a_dataset

Split = Annotated[str | None, Option(metavar="NAME", help="Only train, val or test.")]


def _of_scenes(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel="Scenes")


def _of_models(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel="The model")


@reads_a_dataset
def predict(
    model: Annotated[
        str, Argument(metavar="MODEL", help="An ONNX file, or a Hugging Face name or folder.")
    ],
    src: Annotated[str, Argument(metavar="SRC", help="A picture, a dataset or a scene.")],
    out: Annotated[str, Argument(metavar="OUT", help="A folder, or a .geojson or .gpkg file.")],
    split: Split = None,
    to: Annotated[str | None, Option(metavar="FORMAT", help="By default, coco.")] = None,
    score: Annotated[float | None, Option(help="The least kept: 0.25, or 0.5 on scenes.")] = None,
    nms: Annotated[float, Option(help="The most IoU between two of a class; 1 keeps all.")] = 0.45,
    classes: Annotated[str | None, _of_models("FILE", "Its class names.")] = None,
    layout: Annotated[str | None, _of_models("NAME", "Its family, if it cannot be told.")] = None,
    input_size: Annotated[int | None, _of_models("PIXELS", "If it leaves that open.")] = None,
    batch_size: Annotated[int, _of_models("N", "Pictures at a time.")] = 8,
    device: Annotated[str, _of_models("auto|cpu|cuda", "Where it runs.")] = "auto",
    whole: Annotated[bool, Option("--whole", help="Show it a large file at once.")] = False,
    size: Annotated[int | None, _of_scenes("PIXELS", "A window's side.")] = None,
    stride: Annotated[int | None, _of_scenes("PIXELS", "By default, half a window.")] = None,
    merge: Annotated[float | None, _of_scenes("SHARE", "Overlap that makes two one: 0.5.")] = None,
    bands: Annotated[str | None, _of_scenes("3,2,1", "Which to read, from 1.")] = None,
    gsd: Annotated[float | None, _of_scenes("METRES", "Resample to this pixel size.")] = None,
    statistics: Annotated[str | None, _of_scenes("FILE|none", "Those that chip stored.")] = None,
    overview: Annotated[str | None, _of_scenes("FILE.png", "Draw what was found.")] = None,
    keep_crs: Annotated[
        bool, Option("--keep-crs", help="GeoJSON in the scene's CRS.", rich_help_panel="Scenes")
    ] = False,
    strict: Strict = False,
    prune: Prune = False,
    workers: Annotated[int | None, Option(help="On Ray: by default, one per core.")] = None,
    executor: Executor = "auto",
    address: Address = None,
    json: Json = False,
    debug: Debug = False,
    **reading: Any,
) -> int:
    """Run a detector on pictures, a dataset or a scene."""
    process.prepare()
    try:
        chosen = None if bands is None else [int(band) for band in bands.split(",")]
    except ValueError:
        raise vm.UsageError(f"--bands takes numbers such as 3,2,1, not '{bands}'") from None
    with process.stop_on_signals() as stop, report.progress_bar() as on_progress:
        result = vm.predict(
            model, src, out, split=split, to=to, score=score, nms=nms, classes=classes,
            layout=layout, input_size=input_size, batch_size=batch_size, device=device,
            whole=whole, size=size, stride=stride, merge=merge, bands=chosen, gsd=gsd,
            statistics=statistics, keep_crs=keep_crs, overview=overview, strict=strict,
            prune=prune, workers=workers, executor=executor, address=address, stop=stop,
            on_progress=on_progress, **reading,
        )  # fmt: skip
    summary = report.what_is_held(result, out)
    if result.windows and result.pending:
        summary = "Nothing was written: a scene is done in one go, and starts anew."
    elif result.windows:
        lines = [
            f"{report.count(result.windows, 'window')}, {result.blank:,} of them blank.",
            f"{out} holds {report.count(result.instances, 'object')}, as {result.format}.",
        ]
        summary = "\n".join(lines + summary.splitlines()[2:])
    return report.finish_writing(result, summary, json)


@reads_a_dataset
def evaluate(
    truth: Annotated[str, Argument(metavar="TRUTH", help="A dataset, or a scene's map file.")],
    predictions: Annotated[str, Argument(metavar="PREDICTIONS", help="The same, with scores.")],
    split: Split = None,
    score: Annotated[float, Option(help="The least for precision, recall and F1.")] = 0.25,
    max_detections: Annotated[
        int | None, Option(help="Per class and picture: 100, but all on a scene. 0 is all.")
    ] = None,
    scene: Annotated[str | None, _of_scenes("FILE", "Compare in its pixels.")] = None,
    labels_crs: Annotated[str | None, _of_scenes("CRS|pixel|scene", "The truth's.")] = None,
    class_property: Annotated[str | None, _of_scenes("NAME", "The truth's classes.")] = None,
    layer: Annotated[str | None, _of_scenes("NAME", "Of the truth's GeoPackage.")] = None,
    json: Json = False,
    debug: Debug = False,
    **reading: Any,
) -> int:
    """Score predictions: COCO's mAP, precision, recall and F1; for pairs, EPE and outliers."""
    process.prepare()
    result = vm.evaluate(
        truth, predictions, split=split, score=score, max_detections=max_detections, scene=scene,
        labels_crs=labels_crs, class_property=class_property, layer=layer, **reading,
    )  # fmt: skip
    if result.map is None:
        return report.finish(result, _table_of_links(result.links), json, is_answer=True)
    rows = [
        (each.name, each.instances, each.ap, each.ap50, each.precision, each.recall, each.f1)
        for each in result.per_class
    ]
    means = result.map, result.map50, result.precision, result.recall, result.f1
    rows.append(("all", result.instances, *means))
    width = max(len("class"), *(len(row[0]) for row in rows))
    heads = ("objects", "mAP", "mAP50", "precision", "recall", "F1")
    lines = ["class".ljust(width) + "".join(head.rjust(10) for head in heads)]
    for name, count, *shares in rows:
        cells = [f"{count:,}", *("-" if share is None else f"{share:.3f}" for share in shares)]
        lines.append(name.ljust(width) + "".join(cell.rjust(10) for cell in cells))
    return report.finish(result, "\n".join(lines), json, is_answer=True)


def _table_of_links(links: dict[str, Any]) -> str:
    lines = [f"{'':<20}{'pixels':>14}{'EPE':>10}{'outliers':>10}"]
    for name, score in links.items():
        epe = "-" if score.epe is None else f"{score.epe:.3f}"
        outliers = "-" if score.outliers is None else f"{score.outliers:.2%}"
        lines.append(f"{name:<20}{score.pixels:>14,}{epe:>10}{outliers:>10}")
    return "\n".join(lines)


COMMANDS = (predict, evaluate)
