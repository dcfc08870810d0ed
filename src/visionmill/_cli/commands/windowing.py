"""The `windows` command."""

from collections.abc import Callable

COMMANDS: list[Callable[..., int]] = []
