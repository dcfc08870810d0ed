"""Commands that apply or show a recipe."""

from typing import Annotated, Any

from typer import Argument, Option

import visionmill as vm
from visionmill._cli import process, report
from visionmill._cli.options import (
    Address,
    Backend,
    BackendDevice,
    Debug,
    Executor,
    Json,
    Output,
    Plugins,
    Prune,
    RecipeOption,
    Seed,
    Size,
    Source,
    Strict,
    Workers,
    reads_a_dataset,
)
from visionmill._cli.report import count


@reads_a_dataset
def augment(
    src: Source,
    out: Output,
    n: Annotated[int, Option("-n", "--variants", help="Variants of each training picture.")] = 7,
    recipe: RecipeOption = "default",
    size: Size = None,
    seed: Seed = 0,
    quality: Annotated[int, Option(help="JPEG and WebP quality, 1 to 100.")] = 95,
    workers: Workers = None,
    prune: Prune = False,
    verify: Annotated[bool, Option("--verify", help="Read all back; mend altered files.")] = False,
    watch: Annotated[bool, Option("--watch", help="Keep going as files arrive.")] = False,
    interval: Annotated[float, Option(help="Seconds between rescans while watching.")] = 120,
    to: Annotated[str | None, Option(metavar="FORMAT", help="By default, the source's.")] = None,
    npy: Annotated[bool, Option("--npy", help="Write RAW as float32 .npy, not PNG.")] = False,
    strict: Strict = False,
    plugins: Plugins = None,
    backend: Backend = "cpu",
    device: BackendDevice = None,
    executor: Executor = "auto",
    address: Address = None,
    json: Json = False,
    debug: Debug = False,
    **reading: Any,
) -> int:
    """Write originals and variants, with their labels, ready for a trainer."""
    process.prepare(plugins)
    with process.stop_on_signals() as stop, report.progress_bar() as on_progress:
        if watch:
            report.say(f"Watching {src}; Ctrl-C stops.")
        result = vm.augment(
            src, out, n=n, recipe=recipe, size=size, seed=seed, quality=quality, workers=workers,
            prune=prune, verify=verify, watch=watch, interval=interval, backend=backend,
            executor=executor, address=address, stop=stop, on_progress=on_progress,
            on_pass=report.PassTeller(), to=to, npy=npy, strict=strict, device=device, **reading,
        )  # fmt: skip
    summary = (
        f"{report.tally(result)}.\n{out} holds {count(result.pictures, 'picture')}; "
        f"{result.written:,} written in {result.seconds:.1f} s."
    )
    if watch:
        return report.finish(result, summary, json, tell_problems=False)
    return report.finish_writing(result, summary, json)


@reads_a_dataset
def preview(
    src: Source,
    out: Annotated[
        str, Argument(metavar="OUT", help="A .jpg or .png, or a folder for preview.jpg.")
    ],
    n: Annotated[int, Option("-n", "--variants", help="Variants beside each original.")] = 3,
    samples: Annotated[int, Option(help="Rows on the sheet.")] = 6,
    recipe: RecipeOption = "default",
    size: Size = None,
    seed: Seed = 0,
    plugins: Plugins = None,
    json: Json = False,
    debug: Debug = False,
    **reading: Any,
) -> int:
    """Draw a sheet of originals and variants with their labels."""
    process.prepare(plugins)
    result = vm.preview(
        src, out, n=n, samples=samples, recipe=recipe, size=size, seed=seed, **reading
    )
    return report.finish(result, f"Drew {count(result.samples, 'sample')} in {result.file}", json)


def recipes(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="A recipe's name or file.")] = None,
    size: Size = None,
    from_albumentations: Annotated[
        str | None, Option(metavar="FILE", help="Convert a pipeline that A.save wrote.")
    ] = None,
    plugins: Plugins = None,
    json: Json = False,
    debug: Debug = False,
) -> int:
    """List the named recipes, or print one as YAML to start from."""
    process.prepare(plugins)
    result = vm.recipes(name, size=size, from_albumentations=from_albumentations)
    return report.finish(result, result.yaml or "\n".join(result.names), json, is_answer=True)


COMMANDS = (
    augment,
    preview,
    recipes,
)
