"""What makes a run the same run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import msgspec

from visionmill._augment.recipe import Recipe
from visionmill._jobs.train.surveying import Survey
from visionmill._learn.training.bundle import Subject
from visionmill._learn.training.settings import Settings
from visionmill._runtime.digest import digest
from visionmill._runtime.errors import UsageError

_UNLIKE = {
    "pictures": "on other pictures",
    "labels": "on other labels",
    "pixels": "on pixels of other bands, depth or resolution",
    "validation": "with other validation pictures",
    "recipe": "with another recipe",
}


def identity_of(
    settings: Settings, survey: Survey, subject: Subject, recipe: Recipe
) -> dict[str, Any]:
    """In the order in which a difference explains most."""
    splits, pixels = survey.splits, subject.pixels

    def short(value: object) -> str:
        return digest(msgspec.json.encode(value))

    identity: dict[str, Any] = {
        "classes": subject.classes,
        "pictures": short(ascii(sorted(splits.training.keys()))),
        "labels": survey.labels_digest,
        "pixels": short([pixels.bands, pixels.depth, subject.chips, subject.statistics]),
        "validation": short(ascii(sorted(splits.validation.keys()))),
        "model": settings.model.removeprefix("timm/").rstrip("/"),
        "pretrained": settings.pretrained,
        "head": msgspec.to_builtins(settings.head),
        "size": max(pixels.size),
        "recipe": short(recipe.to_yaml()),
        "seed": settings.seed,
    }
    return identity


def refuse_another_run(stored: Mapping[str, Any], now: Mapping[str, Any], run: str) -> None:
    for name, value in now.items():
        if stored.get(name) != value:
            how = (
                _UNLIKE.get(name) or f"with {name} {_shown(stored.get(name))}, not {_shown(value)}"
            )
            cause = f"this run was trained {how}; go on with what it had, or choose another RUN"
            raise UsageError(cause, file=run, kind="other-run")


def _shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 200 else f"{text[:197]}..."
