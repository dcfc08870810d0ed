"""The `train` command."""

from collections.abc import Callable

COMMANDS: list[Callable[..., int]] = []
