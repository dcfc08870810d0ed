"""The commands. Each imports its job only when it runs, so `--help` is quick."""

import gc
import sys
from typing import Annotated, Any

import typer
from typer import Argument, Option

import visionmill as vm
from visionmill._cli import process, report
from visionmill._cli.report import count

app = typer.Typer(
    help="Fast training data for computer vision, with every label kept on its object.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Source = Annotated[str, Argument(metavar="SRC", help="A dataset's folder, or its data.yaml.")]
RecipeOption = Annotated[str, Option("--recipe", metavar="NAME|FILE", help="See `recipes`.")]
Size = Annotated[
    int | None, Option(metavar="PIXELS", help="The output's side, for a named recipe.")
]
Seed = Annotated[int, Option(help="Another seed gives other variants.")]
Task = Annotated[
    str | None, Option(metavar="detect|segment|obb|pose", help="What the label rows hold.")
]
LabelFrame = Annotated[
    str, Option(metavar="upright|stored", help="How EXIF-turned pictures were labelled.")
]
Plugins = Annotated[
    list[str] | None, Option("--plugin", metavar="FILE.py", help="Run a file that defines ops.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object on standard output.")]
Debug = Annotated[bool, Option("--debug", help="Show a traceback on an error.")]


def _show_version(asked: bool) -> None:
    if asked:
        print(f"visionmill {vm.__version__}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
    debug: Debug = False,
) -> None:
    """`main` reads --debug itself, because it must also work when parsing fails."""


@app.command()
def augment(
    src: Source,
    out: Annotated[
        str, Argument(metavar="OUT", help="The folder to write, or to bring up to date.")
    ],
    n: Annotated[int, Option("-n", "--variants", help="Variants of each training picture.")] = 7,
    recipe: RecipeOption = "default",
    size: Size = None,
    seed: Seed = 0,
    quality: Annotated[int, Option(help="JPEG and WebP quality, 1 to 100.")] = 95,
    workers: Annotated[int | None, Option(help="By default, one per core.")] = None,
    prune: Annotated[bool, Option("--prune", help="Remove outputs whose source is gone.")] = False,
    verify: Annotated[bool, Option("--verify", help="Read all back; mend altered files.")] = False,
    watch: Annotated[bool, Option("--watch", help="Keep going as files arrive.")] = False,
    interval: Annotated[float, Option(help="Seconds between rescans while watching.")] = 120,
    task: Task = None,
    label_frame: LabelFrame = "upright",
    plugins: Plugins = None,
    backend: Annotated[str, Option(metavar="cpu", help="What does the pixels.")] = "cpu",
    executor: Annotated[str, Option(metavar="auto|threads", help="Where the work runs.")] = "auto",
    json: Json = False,
    debug: Debug = False,
) -> int:
    """Write originals and variants, with their labels, ready for a trainer."""
    process.prepare(plugins)
    reading: dict[str, Any] = {"task": task, "label_frame": label_frame}
    with process.stop_on_signals() as stop, report.progress_bar() as on_progress:
        if watch:
            report.say(f"Watching {src}; Ctrl-C stops.")
        result = vm.augment(
            src, out, n=n, recipe=recipe, size=size, seed=seed, quality=quality, workers=workers,
            prune=prune, verify=verify, watch=watch, interval=interval, backend=backend,
            executor=executor, stop=stop, on_progress=on_progress, on_pass=report.PassTeller(),
            **reading,
        )  # fmt: skip
    summary = (
        f"{report.tally(result)}.\n{out} holds {count(result.pictures, 'picture')}; "
        f"{result.written:,} written in {result.seconds:.1f} s."
    )
    status = report.finish(result, summary, json, tell_problems=not watch)
    if watch:
        return status
    if result.pending:
        report.say("Stopped early; run the same command to go on.")
        return process.INTERRUPTED
    in_vain = any(problem.kind == "nothing-done" for problem in result.problems)
    return status if result.processed + result.unchanged and not in_vain else 2


@app.command()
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
    task: Task = None,
    label_frame: LabelFrame = "upright",
    plugins: Plugins = None,
    json: Json = False,
    debug: Debug = False,
) -> int:
    """Draw a sheet of originals and variants with their labels."""
    process.prepare(plugins)
    reading: dict[str, Any] = {"task": task, "label_frame": label_frame}
    result = vm.preview(
        src, out, n=n, samples=samples, recipe=recipe, size=size, seed=seed, **reading
    )
    return report.finish(result, f"Drew {count(result.samples, 'sample')} in {result.file}", json)


@app.command()
def inspect(src: Source, task: Task = None, json: Json = False, debug: Debug = False) -> int:
    """Count what a dataset holds."""
    reading: dict[str, Any] = {"task": task}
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
    return report.finish(result, report.table(table), json, is_answer=True)


@app.command()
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


@app.command()
def demo(
    folder: Annotated[str, Argument(help="Where to put everything.")] = "visionmill-demo",
    json: Json = False,
    debug: Debug = False,
) -> int:
    """Make a small labelled set, augment it and draw a preview."""
    process.prepare()
    result = vm.demo(folder)
    summary = (
        f"Painted a labelled set in {result.source}, and ran:\n"
        f"  visionmill augment {result.source} {result.output}\n"
        f"That made {result.pictures} pictures. Open {result.preview} to see them with their boxes."
    )
    return report.finish(result, summary, json)


@app.command()
def doctor(json: Json = False, debug: Debug = False) -> int:
    """Say what is installed and whether it works."""
    result = vm.doctor()
    table = {
        "visionmill": result.version,
        "python": f"{result.python} on {result.platform}, {count(result.cores, 'core')}",
        **result.packages,
        **{f"extra: {name}": "yes" if has else "no" for name, has in result.extras.items()},
        "verdict": "see the messages above" if result.problems else "all is well",
    }
    return report.finish(result, report.table(table), json, is_answer=True)


def main() -> None:
    arguments = sys.argv[1:]
    try:
        status = app(arguments, prog_name="visionmill", standalone_mode=False)
    except (KeyboardInterrupt, typer.Abort):
        status = process.INTERRUPTED
    except Exception as error:
        if "--debug" in arguments:
            raise
        status = report.fail(error, "--json" in arguments)
    gc.freeze()  # the exit need not search every object for cycles
    sys.exit(status)
