"""Frozen keyword parameters, declared as annotations and checked when they are given."""

from __future__ import annotations

import functools
import typing
from collections.abc import Iterable
from typing import Any, ClassVar

import pydantic
from pydantic.fields import FieldInfo

from visionmill._runtime.errors import RecipeError, excerpt, suggest

_CONFIG = pydantic.ConfigDict(
    extra="forbid",
    allow_inf_nan=False,
    validate_default=True,
    arbitrary_types_allowed=True,
    protected_namespaces=(),
)


class ParameterError(RecipeError):
    """A recipe error that knows its parameter, so that a file's reader can name the line."""

    parameter = ""


class Parameters:
    """Not itself a pydantic model: building one per op would add a tenth of a second to start-up,
    and would make pydantic's methods part of our public surface.
    """

    name: ClassVar[str] = ""

    def __init__(self, /, *unnamed: object, **parameters: Any) -> None:
        model = self._model()
        if unnamed:
            names = ", ".join(model.model_fields)
            raise ParameterError(f"{self.name} takes parameters by name: {names}")
        try:
            self.__dict__.update(model.model_validate(parameters).__dict__)
        except pydantic.ValidationError as errors:
            raise _explained(errors, self.name, model.model_fields) from None
        self._check()

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"{self.name} cannot be changed; make a new one")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(type(self))

    def _check(self) -> None:
        """For rules that span parameters."""

    @classmethod
    def _fields(cls) -> dict[str, FieldInfo]:
        return cls._model().model_fields

    @classmethod
    @functools.cache
    def _model(cls) -> type[pydantic.BaseModel]:
        fields: dict[str, Any] = {
            name: (hint, getattr(cls, name, ...))
            for name, hint in typing.get_type_hints(cls, include_extras=True).items()
            if typing.get_origin(hint) is not ClassVar and not name.startswith("_")
        }
        return pydantic.create_model(cls.__name__, __config__=_CONFIG, **fields)


def _explained(
    errors: pydantic.ValidationError, owner: str, valid: Iterable[str]
) -> ParameterError:
    # A misspelt name also makes the right one go missing; the misspelling is the cause.
    error = min(errors.errors(), key=lambda each: each["type"] != "extra_forbidden")
    parameter = str(error["loc"][0]) if error["loc"] else ""
    reason = error["msg"].removeprefix("Value error, ").replace("Input", "it")
    if error["type"] == "extra_forbidden":
        cause = f"{owner} has no parameter {excerpt(parameter)}; {suggest(parameter, valid)}"
    elif error["type"] == "missing":
        cause = f"{owner} needs the parameter '{parameter}'"
    elif isinstance(error["input"], (list, tuple, dict)):
        cause = f"{owner}: {parameter}: {reason}" if parameter else f"{owner}: {reason}"
    else:
        cause = f"{owner}: {parameter} is {excerpt(error['input'])}, but {reason}"
    explained = ParameterError(cause)
    explained.parameter = parameter
    return explained
