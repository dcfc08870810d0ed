"""Commands for the packed store."""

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
    Source,
    Strict,
    Workers,
    reads_a_dataset,
)


@reads_a_dataset
def pack(
    src: Source,
    out: Output,
    decoded: Annotated[bool, Option("--decoded", help="Store pixels, not picture files.")] = False,
    max_size: Annotated[
        int | None, Option(metavar="PIXELS", help="Store pixels, no longer than this on a side.")
    ] = None,
    shard_mb: Annotated[float, Option(help="A shard's size in megabytes.")] = 64,
    append: Annotated[bool, Option("--append", help="Keep samples that SRC lacks.")] = False,
    force: Annotated[bool, Option("--force", help="Let the pack lose any samples.")] = False,
    strict: Strict = False,
    workers: Workers = None,
    executor: Executor = "auto",
    address: Address = None,
    json: Json = False,
    debug: Debug = False,
    **reading: Any,
) -> int:
    """Store a dataset as tar shards with an index, to open at once and to stream."""
    process.prepare()
    with process.stop_on_signals() as stop, report.progress_bar() as on_progress:
        result = vm.pack(
            src, out, decoded=decoded, max_size=max_size, shard_mb=shard_mb, append=append,
            force=force, strict=strict, workers=workers, executor=executor, address=address,
            stop=stop, on_progress=on_progress, **reading,
        )  # fmt: skip
    summary = f"{report.tally(result)}."
    if result.samples:
        summary += (
            f"\n{out} holds {report.count(result.samples, 'sample')} "
            f"({report.largest(result.splits)}) in {_shards(result)}."
        )
    return report.finish_writing(result, summary, json)


def verify(
    pack: Annotated[str, Argument(metavar="PACK", help="A pack's folder or address.")],
    workers: Workers = None,
    json: Json = False,
    debug: Debug = False,
) -> int:
    """Check every byte of a pack against its checksums."""
    process.prepare()
    with report.progress_bar() as on_progress:
        result = vm.verify(pack, workers=workers, on_progress=on_progress)
    samples = report.count(result.samples, "sample")
    summary = f"{pack} is sound: {samples} in {_shards(result)}."
    if any(problem.severity == "error" for problem in result.problems):
        lost = f"{result.damaged:,} of {samples}" if result.samples else "its samples"
        summary = f"{pack} is damaged: {lost} cannot be read."
    return report.finish(result, summary, json)


def _shards(result: Any) -> str:
    return f"{report.count(result.shards, 'shard')}, {result.bytes / 1e6:,.1f} MB"


COMMANDS = (pack, verify)
