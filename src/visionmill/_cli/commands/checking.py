"""Commands that find a dataset's faults and split it."""

from collections import Counter
from typing import Annotated, Any

from typer import Option

import visionmill as vm
from visionmill._cli import process
from visionmill._cli import report as printing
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

Group = Annotated[
    str | None,
    Option(metavar="REGEX", help="Paths in which it captures the same text belong together."),
]
GroupByFolder = Annotated[
    bool | None,
    Option("--group-by-folder/--no-group-by-folder", help="A folder's pictures belong together."),
]
IgnoreRelations = Annotated[
    str | None,
    Option(metavar="A,B", help="Any of clips, near-duplicates, scenes and variants."),
]
_LEFT_OUT = {
    "variant": "variants of pictures in val or test, which hold only originals",
    "gap": "frames or windows between the blocks of a clip",
    "joins-splits": "new pictures that are related to several splits",
}


@reads_a_dataset
def check(
    src: Source,
    report: Annotated[
        str | None, Option(metavar="FILE.html", help="Write a page with plots and pictures.")
    ] = None,
    csv: Annotated[str | None, Option(metavar="FILE.csv", help="Write the problems.")] = None,
    group: Group = None,
    group_by_folder: GroupByFolder = None,
    ignore_relations: IgnoreRelations = None,
    workers: Workers = None,
    executor: Executor = "auto",
    address: Address = None,
    json: Json = False,
    debug: Debug = False,
    **reading: Any,
) -> int:
    """Find broken files, faulty labels, duplicates and leaks between splits."""
    process.prepare()
    with printing.progress_bar() as on_progress:
        result = vm.check(
            src, report=report, csv=csv, group=group, group_by_folder=bool(group_by_folder),
            ignore_relations=ignore_relations or (), workers=workers, executor=executor,
            address=address, on_progress=on_progress, **reading,
        )  # fmt: skip
    table = {"samples": f"{result.samples:,} ({printing.largest(result.splits)})"}
    for severity in ("error", "warning"):
        kinds = Counter(p.kind for p in result.problems if p.severity == severity)
        listed = f" ({printing.largest(dict(kinds.most_common()))})" if kinds else ""
        table[f"{severity}s"] = f"{kinds.total():,}{listed}"
    table |= {name: file for name, file in (("report", report), ("csv", csv)) if file}
    return printing.finish(result, printing.table(table), json, is_answer=True)


@reads_a_dataset
def split(
    src: Source,
    out: Output,
    ratios: Annotated[
        str | None, Option(metavar="TRAIN/VAL[/TEST]", help="As last time, or else 80/10/10.")
    ] = None,
    seed: Annotated[int | None, Option(help="As last time, or else 0.")] = None,
    to: Annotated[str | None, Option(metavar="FORMAT", help="By default, the source's.")] = None,
    group: Group = None,
    group_by_folder: GroupByFolder = None,
    ignore_relations: IgnoreRelations = None,
    gap: Annotated[
        int | None,
        Option(metavar="FRAMES", help="Left out where a clip is cut; 12, or 0 for windows."),
    ] = None,
    keep_variants: Annotated[
        bool | None,
        Option("--keep-variants/--no-keep-variants", help="Allow variants in val and test."),
    ] = None,
    fresh: Annotated[bool, Option("--fresh", help="Assign every picture anew.")] = False,
    strict: Strict = False,
    prune: Prune = False,
    workers: Workers = None,
    executor: Executor = "auto",
    json: Json = False,
    debug: Debug = False,
    **reading: Any,
) -> int:
    """Copy a dataset into train, val and test, with related pictures in one split."""
    process.prepare()
    with process.stop_on_signals() as stop, printing.progress_bar() as on_progress:
        result = vm.split(
            src, out, ratios=ratios, seed=seed, to=to, group=group,
            group_by_folder=group_by_folder, ignore_relations=ignore_relations, gap=gap,
            keep_variants=keep_variants, fresh=fresh, strict=strict, prune=prune, workers=workers,
            executor=executor, stop=stop, on_progress=on_progress, **reading,
        )  # fmt: skip
    lines = [printing.what_is_held(result, out) if result.groups else f"{printing.tally(result)}."]
    lines += ["Left out:"] * bool(result.left_out)
    lines += [f"  {_LEFT_OUT[why]}: {len(keys):,}" for why, keys in result.left_out.items()]
    return printing.finish_writing(result, "\n".join(lines), json)


COMMANDS = (check, split)
