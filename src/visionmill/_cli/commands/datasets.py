"""Commands that describe or rewrite a dataset."""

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
    Prune,
    Source,
    Strict,
    Workers,
    reads_a_dataset,
)


@reads_a_dataset
def inspect(src: Source, json: Json = False, debug: Debug = False, **reading: Any) -> int:
    """Count what a dataset holds."""
    process.prepare()
    result = vm.inspect(src, **reading)
    used = result.instances_per_class
    table = {
        "format": f"{result.format} ({', '.join(result.label_kinds) or 'no labels'})",
        "samples": f"{result.samples:,} ({report.largest(result.splits)})",
        "backgrounds": f"{result.backgrounds:,}",
        "instances": f"{result.instances:,}",
        "classes": f"{len(result.classes):,}, {len(used):,} used ({report.largest(used)})",
        "sizes": f"{len(result.sizes):,} ({report.largest(result.sizes)})",
    }
    if result.format == "windows":
        facts = vars(result)
        table["clips"] = f"{len(facts['clips']):,} ({report.largest(facts['clips'])})"
        table["frames"] = f"{facts['frames']:,}"
        table["offsets"] = f"{', '.join(facts['past'])}; future {facts['future']}"
    if len(result.splits) > 1:
        table["instances"] += f" ({report.largest(result.instances_per_split)})"
    return report.finish(result, report.table(table), json, is_answer=True)


@reads_a_dataset
def convert(
    sources: Annotated[
        list[str], Argument(metavar="SRC...", help="One dataset, or several to merge.")
    ],
    out: Output,
    to: Annotated[str, Option(metavar="FORMAT", help="yolo, coco, voc, tfrecord, npz and others.")],
    rename: Annotated[
        list[str] | None, Option(metavar="OLD=NEW", help="Rename or merge a class.")
    ] = None,
    drop: Annotated[
        list[str] | None, Option(metavar="CLASS", help="Leave its objects out.")
    ] = None,
    classes: Annotated[str | None, Option(metavar="A,B,...", help="All classes, in order.")] = None,
    shards: Annotated[int, Option(help="TFRecord files per split.")] = 1,
    gzip: Annotated[bool, Option("--gzip", help="Compress TFRecord files.")] = False,
    strict: Strict = False,
    prune: Prune = False,
    workers: Workers = None,
    executor: Executor = "auto",
    address: Address = None,
    json: Json = False,
    debug: Debug = False,
    **reading: Any,
) -> int:
    """Write a dataset in another format, and say what that cannot hold."""
    process.prepare()
    renames = _renames(rename or [])
    with process.stop_on_signals() as stop, report.progress_bar() as on_progress:
        result = vm.convert(
            sources, out, to=to, rename=renames,
            drop=drop or (), classes=classes and [name.strip() for name in classes.split(",")],
            shards=shards, gzip=gzip, strict=strict, prune=prune, workers=workers,
            executor=executor, address=address, stop=stop, on_progress=on_progress, **reading,
        )  # fmt: skip
    return report.finish_writing(result, report.what_is_held(result, out), json)


def _renames(pairs: list[str]) -> dict[str, str]:
    renames: dict[str, str] = {}
    for pair in pairs:
        old, equals, new = pair.partition("=")
        if not equals:
            raise vm.UsageError(f"--rename takes OLD=NEW, not '{pair}'")
        if renames.setdefault(old, new) != new:
            raise vm.UsageError(f"--rename gives '{old}' two names, '{renames[old]}' and '{new}'")
    return renames


COMMANDS = (inspect, convert)
