"""Packages that only some uses need."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from visionmill._runtime.errors import UsageError


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        cause = f'{purpose} needs {package}: run `pip install "visionmill[{extra}]"`'
        raise UsageError(cause, kind="missing-extra") from error
