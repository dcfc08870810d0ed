"""`visionmill recipes`: a recipe as YAML to start from."""

from __future__ import annotations

import os
from dataclasses import dataclass

from visionmill._augment.named import RECIPES
from visionmill._augment.recipe import resolve
from visionmill._runtime.errors import Problem


@dataclass
class RecipesResult:
    names: list[str]
    yaml: str | None
    problems: list[Problem]


def recipes(
    name: str | os.PathLike[str] | None = None, *, size: int | None = None
) -> RecipesResult:
    """The names of the ready recipes and, given a name or a file, that recipe in full."""
    return RecipesResult(list(RECIPES), None if name is None else resolve(name, size).to_yaml(), [])
