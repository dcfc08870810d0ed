"""One list of classes for all scenes."""

from __future__ import annotations

from collections.abc import Sequence

from visionmill._jobs.chip.inputs import LabelledScene
from visionmill._runtime.errors import UsageError, excerpt
from visionmill._scenes.properties import UNNAMED_CLASS

_MOST_NUMBERED = 1000


def settle_classes(
    sources: Sequence[LabelledScene], declared: Sequence[str], given: Sequence[str] | None
) -> tuple[list[str], dict[str, int]]:
    """The output's classes, and the index of each name that the labels use."""
    files = {name: source.objects.file for source in sources for name in source.objects.names}
    numbers = {name: int(name) for name in files if _is_small_number(name)}
    if given is None:
        if files and len(numbers) == len(files) and not declared:  # so each keeps its number
            return [*map(str, range(max(numbers.values()) + 1))], numbers
        names = list(dict.fromkeys([*declared, *sorted(files)])) or [UNNAMED_CLASS]
        return names, {name: at for at, name in enumerate(names)}
    names = list(given)
    is_sound = all(isinstance(name, str) and name.strip() for name in names)
    if isinstance(given, str) or not names or not is_sound or len({*names}) < len(names):
        raise UsageError("classes must be a list of names, each given once")
    indices = {name: at for at, name in enumerate(names)}
    if numbers.keys().isdisjoint(indices):
        indices |= {name: at for name, at in numbers.items() if at < len(names)}
    if len(names) == 1:
        indices.setdefault(UNNAMED_CLASS, 0)
    for name, file in files.items():
        if name not in indices:
            hint = "; class ids count from 0" if name in numbers else ""
            raise UsageError(f"classes does not list its class {excerpt(name)}{hint}", file=file)
    return names, indices


def _is_small_number(name: str) -> bool:
    return name.isascii() and name.isdigit() and len(name) < 9 and int(name) < _MOST_NUMBERED
