"""Arguments and flags that several commands share."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, Option

Source = Annotated[
    str, Argument(metavar="SRC", help="A dataset: a folder, a label file or a .zip.")
]
RecipeOption = Annotated[str, Option("--recipe", metavar="NAME|FILE", help="See `recipes`.")]
Size = Annotated[
    int | None, Option(metavar="PIXELS", help="The output's side, for a named recipe.")
]
Seed = Annotated[int, Option(help="Another seed gives other variants.")]
Plugins = Annotated[
    list[str] | None, Option("--plugin", metavar="FILE.py", help="Run a file that defines ops.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object on standard output.")]
Debug = Annotated[bool, Option("--debug", help="Show a traceback on an error.")]
Output = Annotated[
    str, Argument(metavar="OUT", help="The folder to write, or to bring up to date.")
]
Workers = Annotated[int | None, Option(help="By default, one per core.")]
Backend = Annotated[str, Option(metavar="auto|cpu|torch", help="What does the pixels.")]
BackendDevice = Annotated[
    str | None, Option(metavar="cpu|cuda|mps", help="For torch; by default CUDA if there is any.")
]
Executor = Annotated[str, Option(metavar="auto|threads|ray", help="Where the work runs.")]
Address = Annotated[
    str | None, Option(metavar="HOST:PORT", help="A Ray cluster; by default, a local Ray starts.")
]
Prune = Annotated[bool, Option("--prune", help="Remove outputs whose source is gone.")]
Strict = Annotated[bool, Option("--strict", help="Stop at the first bad file.")]

_READING = {
    "format": (str, "NAME", "The source's format, if it cannot be told."),
    "images": (str, "FOLDER", "Where the pictures are, if not with the labels."),
    "task": (str, "detect|segment|obb|pose", "Which labels to take, and what YOLO rows hold."),
    "label_frame": (str, "upright|stored", "How EXIF-turned pictures were labelled."),
    "voc_origin": (int, "1|0", "The number of the first pixel in VOC files."),
    "raw": (bool, None, "Read PNG and TIFF as linear counts, and prefer RAW files to JPEG."),
    "bayer": (str, "RGGB|GRBG|GBRG|BGGR|none", "The pattern of RAW mosaics."),
    "black_level": (float, "COUNT", "The RAW value that becomes 0."),
    "white_level": (str, "COUNT|14bit|99%", "The RAW value that becomes 1."),
}


def reads_a_dataset(command: Callable[..., int]) -> Callable[..., int]:
    """Give a command the flags of `vm.open`. Those that were set arrive in its `**reading`."""
    signature = inspect.signature(command)
    own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    flags = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[
                kind | None, Option(f"--{name.replace('_', '-')}", metavar=metavar, help=text)
            ],
        )
        for name, (kind, metavar, text) in _READING.items()
    ]

    @functools.wraps(command)
    def with_flags(**given: Any) -> int:
        return command(**{k: v for k, v in given.items() if v is not None or k not in _READING})

    with_flags.__signature__ = signature.replace(parameters=own + flags)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {p.name: p.annotation for p in own + flags}
    return with_flags
