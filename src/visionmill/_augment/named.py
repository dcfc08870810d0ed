"""The ready recipes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from visionmill._augment import ops
from visionmill._augment.op import Op

_Made = tuple[list[Op], dict[str, Any]]
_GREY = (114,)


def _default(size: Any) -> _Made:
    return [
        ops.RandomResizedCrop(size=size, area=(0.8, 1.0)),
        ops.HorizontalFlip(),
        ops.Rotate(degrees=25),
        ops.ColorTwist(brightness=0.05, contrast=0.05, hue=8, saturation=0.08, value=0.08),
        ops.GaussianNoise(sigma=(0.0, 0.02)),
    ], {}


def _detect(size: Any) -> _Made:
    return [
        ops.Letterbox(size=640 if size is None else size),
        ops.Affine(scale=(0.5, 1.5), shift=0.1, degrees=10, fill=_GREY),
        ops.HorizontalFlip(),
        ops.HSV(),
    ], {"min_size": 2}


def _yolo(size: Any) -> _Made:
    frame = ops.Letterbox(size=640 if size is None else size)
    width, height = frame.size
    return [
        ops.LongestSide(size=max(width, height)),
        # Twice the size, as in Ultralytics; the affine step picks what is ever rendered.
        ops.Mosaic(size=(2 * width, 2 * height)),
        ops.Affine(scale=(0.5, 1.5), shift=0.1, size=frame.size, fill=_GREY),
        ops.HSV(),
        ops.HorizontalFlip(),
    ], {"min_visible": 0.1, "min_size": 2}


def _classify(size: Any) -> _Made:
    size = 224 if size is None else size
    crop = ops.RandomResizedCrop(size=size, area=(0.08, 1.0), aspect=(3 / 4, 4 / 3))
    return [crop, ops.HorizontalFlip()], {}


def _aerial(size: Any) -> _Made:
    # Only ops that mean something for any bands and type.
    return [
        ops.RandomResizedCrop(size=size, area=(0.7, 1.0)),
        ops.D4(),
        ops.BrightnessContrast(brightness=0, contrast=0.15),
    ], {}


def _raw(size: Any, **dark: Any) -> _Made:
    return [ops.Letterbox(size=512 if size is None else size, fill=0), ops.Unprocess(**dark)], {}


def _night(size: Any) -> _Made:
    return _raw(size, brightness=(0.1, 0.3), noise="log")


def _none(size: Any) -> _Made:
    return [] if size is None else [ops.Letterbox(size=size)], {}


RECIPES: dict[str, Callable[[Any], _Made]] = {
    "default": _default,
    "detect": _detect,
    "yolo": _yolo,
    "classify": _classify,
    "aerial": _aerial,
    "raw": _raw,
    "night": _night,
    "none": _none,
}
