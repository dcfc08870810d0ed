"""Ops that blur, sharpen or lose detail. Every kernel is centred, so nothing shifts."""

from __future__ import annotations

import math
from typing import Annotated, Any, ClassVar

import cv2
import numpy as np
from pydantic import AfterValidator

from visionmill._augment.filters import clip_float
from visionmill._augment.kinds import Degrees, Factors, IntRange, Range, Shares, within
from visionmill._augment.op import PixelOp
from visionmill._augment.ops.framing import scaled
from visionmill._codecs import jpeg
from visionmill._runtime.arrays import Array, by_bands
from visionmill._runtime.errors import RecipeError
from visionmill._runtime.randomness import KeyedRandom


def _holds_an_odd_size(sizes: tuple[int, int]) -> tuple[int, int]:
    if sizes[0] | 1 > sizes[1]:
        raise ValueError("a kernel's side must be odd, or the picture would shift")
    return sizes


OddSizes = Annotated[IntRange, within(1, 255), AfterValidator(_holds_an_odd_size)]


class KernelBlur(PixelOp, abstract=True):
    size: OddSizes = (3, 7)

    needs_range = False

    def pick(self, random: KeyedRandom) -> dict[str, Any]:
        low, high = self.size
        return {**super().pick(random), "size": random.randrange(low | 1, high + 1, 2)}


class BoxBlur(KernelBlur):
    """The mean of a square with an odd side of `size`."""

    @staticmethod
    def apply(image: Array, size: int) -> Array:
        return by_bands(lambda bands: cv2.blur(bands, (size, size)), image)


class MedianBlur(KernelBlur):
    """The median of a square with an odd side of `size`; up to 5 unless the picture is uint8."""

    size: OddSizes = (3, 5)

    @staticmethod
    def apply(image: Array, size: int) -> Array:
        if size > 5 and image.dtype != np.uint8:
            raise RecipeError(f"median_blur takes a size up to 5 on {image.dtype}, not {size}")
        return by_bands(lambda bands: cv2.medianBlur(bands, size), image)


class MotionBlur(KernelBlur):
    """The mean along a line of odd length `size`, at an angle of `degrees`."""

    degrees: Degrees = (-90, 90)

    @staticmethod
    def apply(image: Array, size: int, degrees: float) -> Array:
        reach, angle = size // 2, math.radians(degrees)
        kernel = np.zeros((size, size), np.float32)
        for step in range(-reach, reach + 1):
            row, column = round(-step * math.sin(angle)), round(step * math.cos(angle))
            kernel[reach + row, reach + column] += 1 / size
        return _convolve(image, kernel)


class GaussianBlur(PixelOp):
    """Gaussian blur with `sigma` in pixels."""

    sigma: Annotated[Range, within(0, 100)] = (0.5, 3)

    needs_range = False

    @staticmethod
    def apply(image: Array, sigma: float) -> Array:
        side = 2 * math.ceil(3 * sigma) + 1
        return by_bands(lambda bands: cv2.GaussianBlur(bands, (side, side), sigma), image)


class Sharpen(PixelOp):
    """Blend by `amount` with the picture's edges laid over a copy of that `lightness`."""

    amount: Shares = (0.2, 0.5)
    lightness: Factors = (1, 1)

    @staticmethod
    def apply(image: Array, amount: float, lightness: float) -> Array:
        kernel = np.full((3, 3), -amount, np.float32)
        kernel[1, 1] = 1 - amount + amount * (8 + lightness)
        return clip_float(_convolve(image, kernel))


class Sharpness(PixelOp):
    """Multiply the distance from a slightly smoothed copy by a `factor`: below 1 softens."""

    factor: Factors = (0.5, 2)

    @staticmethod
    def apply(image: Array, factor: float) -> Array:
        kernel = np.full((3, 3), (1 - factor) / 13, np.float32)
        kernel[1, 1] = factor + (1 - factor) * 5 / 13
        return clip_float(_convolve(image, kernel))


class JpegDamage(PixelOp):
    """Compress as a JPEG of this `quality`."""

    quality: Annotated[IntRange, within(1, 100)] = (30, 90)

    bands: ClassVar[tuple[int, ...] | None] = (1, 3)
    dtypes = (np.uint8,)

    @staticmethod
    def apply(image: Array, quality: int) -> Array:
        damaged = jpeg.decode(jpeg.encode(image, quality))
        assert damaged is not None
        return damaged[:, :, : image.shape[2]]


class Downscale(PixelOp):
    """Shrink by `scale` and enlarge again, smoothly or in `blocky` pixels."""

    scale: Annotated[Range, within(0.01, 1)] = (0.25, 0.5)
    blocky: bool = False

    needs_range = False

    @staticmethod
    def apply(image: Array, scale: float, blocky: bool) -> Array:
        size = image.shape[1], image.shape[0]
        method = cv2.INTER_NEAREST_EXACT if blocky else cv2.INTER_LINEAR

        def round_trip(bands: Array) -> Array:
            small = cv2.resize(bands, scaled(size, scale), interpolation=method)
            return np.asarray(cv2.resize(small, size, interpolation=method))

        return by_bands(round_trip, image)


def _convolve(image: Array, kernel: Array) -> Array:
    return by_bands(lambda bands: cv2.filter2D(bands, -1, kernel), image)
