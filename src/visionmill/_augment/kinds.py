"""The kinds of parameter that ops take, with their checks."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from visionmill._runtime.arrays import MAX_SIDE, SIZE_LIMIT, within_size_limit


def _pair(value: Any) -> Any:
    if not isinstance(value, (list, tuple)):
        return value, value
    if len(value) != 2:
        raise ValueError("give one number or two, with a point for decimals, as in [0.8, 1.0]")
    return value


def _symmetric_pair(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return _pair(value)
    try:
        return 0.0 - abs(float(value)), abs(float(value))
    except (TypeError, ValueError):
        return value, value  # pydantic says what is wrong with it


def _ordered(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError(f"the range is backwards; write [{pair[1]:g}, {pair[0]:g}]")
    return pair


def _within_size_limit(size: tuple[int, int]) -> tuple[int, int]:
    if min(size) < 1:
        raise ValueError("a side must be at least 1")
    if not within_size_limit(size):
        raise ValueError(f"{size[0]} x {size[1]} is too large; {SIZE_LIMIT}")
    return size


def _per_band(value: Any) -> Any:
    return value if isinstance(value, (list, tuple)) else (value,)


def _per_side(value: Any) -> Any:
    return value if isinstance(value, (list, tuple)) else (value,) * 4


def within(low: float, high: float) -> AfterValidator:
    """Bounds for both ends of a range."""

    def check(pair: tuple[float, ...]) -> tuple[float, ...]:
        if not all(low <= value <= high for value in pair):
            raise ValueError(f"it must lie between {low:g} and {high:g}")
        return pair

    return AfterValidator(check)


# Marks the parameters that `PixelOp.pick` draws from.
DRAWN_NUMBER, DRAWN_INTEGER = "drawn number", "drawn integer"

# (low, high); one number means exactly that.
Range = Annotated[
    tuple[float, float], BeforeValidator(_pair), AfterValidator(_ordered), DRAWN_NUMBER
]
IntRange = Annotated[
    tuple[int, int], BeforeValidator(_pair), AfterValidator(_ordered), DRAWN_INTEGER
]
# (low, high); one number means that much either way.
Spread = Annotated[
    tuple[float, float], BeforeValidator(_symmetric_pair), AfterValidator(_ordered), DRAWN_NUMBER
]
# (width, height); one number means a square.
FrameSize = Annotated[tuple[int, int], BeforeValidator(_pair), AfterValidator(_within_size_limit)]
Margins = Annotated[tuple[int, int, int, int], BeforeValidator(_per_side), within(0, MAX_SIDE)]
Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]
Share = Annotated[float, Field(ge=0, le=1)]
Shares = Annotated[Range, within(0, 1)]
SignedShares = Annotated[Spread, within(-1, 1)]
Factors = Annotated[Range, within(0, 100)]
Degrees = Annotated[Spread, within(-360, 360)]
PerBand = Annotated[tuple[float, ...], Field(min_length=1), BeforeValidator(_per_band)]
FillColour = Annotated[PerBand, within(0, 255)]
