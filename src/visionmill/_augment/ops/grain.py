"""Noise."""

from __future__ import annotations

from typing import Any, ClassVar

import cv2
import numpy as np

from visionmill._augment.filters import clip_float
from visionmill._augment.kinds import Shares
from visionmill._augment.noise import add_noise
from visionmill._augment.op import PixelOp
from visionmill._runtime.arrays import Array, as_pixels, white
from visionmill._runtime.randomness import KeyedRandom, array_generator


class Seeded(PixelOp, abstract=True):
    """An op whose `apply` draws arrays of its own, from a `seed` kept in the plan."""

    def pick(self, random: KeyedRandom) -> dict[str, Any]:
        return {**super().pick(random), "seed": random.new_seed()}


class GaussianNoise(Seeded):
    """Gaussian noise, with `sigma` a share of the range. `grey` noise is the same in every band."""

    sigma: Shares = (0, 0.02)
    grey: bool = True

    @staticmethod
    def apply(image: Array, sigma: float, grey: bool, seed: int) -> Array:
        rows, shared_by = image.reshape(len(image), -1), image.shape[2] if grey else 1
        noisy = add_noise(rows, sigma * white(image), seed, shared_by=shared_by)
        return clip_float(noisy.reshape(image.shape))


class ISONoise(Seeded):
    """A sensor at high gain: grain that grows with the light, and coarser colour speckle.

    `grain` is the sigma on white and `color` that of the speckle, as shares of the range.
    """

    grain: Shares = (0.02, 0.08)
    color: Shares = (0.005, 0.03)

    bands: ClassVar[tuple[int, ...] | None] = (3,)

    @staticmethod
    def apply(image: Array, grain: float, color: float, seed: int) -> Array:
        height, width, _ = image.shape
        top = white(image)
        luma = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32)
        shot = add_noise(np.zeros_like(luma), grain * top**0.5, seed) * np.sqrt(luma.clip(min=0))
        coarse = np.zeros(((height + 1) // 2, (width + 1) // 2 * 3), np.float32)
        speckle = add_noise(coarse, color * top, seed + 1).reshape(len(coarse), -1, 3)
        noise = cv2.resize(speckle, (width, height), interpolation=cv2.INTER_NEAREST)
        noise += cv2.cvtColor(shot, cv2.COLOR_GRAY2RGB)
        if image.dtype == np.uint8:
            return np.asarray(cv2.add(image, noise, dtype=cv2.CV_8U))
        return as_pixels(image + noise, image)


class SaltAndPepper(Seeded):
    """Turn a share (`amount`) of the pixels white or black; `salt` is the share of those white."""

    amount: Shares = (0.01, 0.05)
    salt: Shares = (0.5, 0.5)

    @staticmethod
    def apply(image: Array, amount: float, salt: float, seed: int) -> Array:
        result = image.copy()
        pixels = result.reshape(-1, image.shape[2])
        # Places are drawn with repeats; this many draws hit the asked share.
        count = round(-np.log1p(-min(amount, 0.999)) * len(pixels))
        places, shades = array_generator(seed).random((2, count))
        pixels[(places * len(pixels)).astype(np.intp)] = ((shades < salt) * white(image))[:, None]
        return result
