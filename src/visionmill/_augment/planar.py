"""The fast way to JPEG variants: everything is done on the YCbCr 4:2:0 planes that JPEG stores.

There is half as much to warp as in RGB, noise touches one plane, and the encoder converts nothing.
"""

from __future__ import annotations

import cv2
import numpy as np

from visionmill._augment.cpu import last_stage_start
from visionmill._augment.filters import fold_matrices
from visionmill._augment.noise import add_noise
from visionmill._augment.ops.colour import FROM_YCC, TO_YCC
from visionmill._augment.ops.grain import GaussianNoise
from visionmill._augment.steps import Erase, Filter, Overlay, Track
from visionmill._codecs.jpeg import Planes
from visionmill._geometry import matrices, rings
from visionmill._geometry.chain import Chain, local_scale
from visionmill._geometry.resample import ALIASING_SCALE, halve, warp
from visionmill._runtime.arrays import Array
from visionmill._runtime.lazy import lazy

_HALF, _DOUBLE = matrices.scaling(0.5, 0.5), matrices.scaling(2.0, 2.0)
_UNCHANGED = np.eye(3, 4)


class PlanarSource:
    """One uint8 RGB picture, converted once for all of its variants."""

    def __init__(self, image: Array) -> None:
        self._image = image
        self._output: Planes | None = None

    def render(self, track: Track) -> Planes | None:
        """The track's output, valid until the next call; None if it has to go through RGB."""
        chain, colour = track.chain, _as_planar_colour(track)
        if colour is None or not _is_one_plain_warp(chain) or self._image.shape[2] != 3:
            return None
        assert chain.matrix is not None
        matrix, sigma, seed = colour
        luma, blue, red, (width, height) = output = self._buffers(chain)

        backward = matrices.invert(chain.matrix)
        # Chroma sits in the middle of each 2 x 2 block, so its coordinates are exactly halved.
        chroma_backward = matrices.compose(_DOUBLE, backward, _HALF)
        source_luma, source_blue, source_red = self._planes
        warp(source_luma, backward, luma.shape[::-1], out=luma)
        cb, cr = (warp(p, chroma_backward, blue.shape[::-1]) for p in (source_blue, source_red))

        (gain, _, _, offset), *chroma_rows = matrix.tolist()
        add_noise(luma, sigma * 255, seed, gain=gain, offset=offset * 255, out=luma)
        for plane, (_, by_cb, by_cr, shift) in zip((blue, red), chroma_rows, strict=True):
            cv2.addWeighted(cb, by_cb, cr, by_cr, 128 * (1 - by_cb - by_cr) + shift * 255, plane)

        for ring, fill in chain.paddings:
            _paint(output, ring, fill)
        luma[:, width:] = luma[:, width - 1 : width]
        luma[height:] = luma[height - 1]
        return output

    @lazy
    def _planes(self) -> tuple[Array, Array, Array]:
        small = cv2.cvtColor(halve(self._image), cv2.COLOR_RGB2YCrCb)
        luma = cv2.cvtColor(self._image, cv2.COLOR_RGB2GRAY)
        return luma, cv2.extractChannel(small, 2), cv2.extractChannel(small, 1)

    def _buffers(self, chain: Chain) -> Planes:
        if self._output is None or self._output.size != chain.size:
            columns, rows = ((side + 1) // 2 for side in chain.size)
            blue, red = np.empty((2, rows, columns), np.uint8)
            self._output = Planes(
                np.empty((2 * rows, 2 * columns), np.uint8), blue, red, chain.size
            )
        return self._output


def _is_one_plain_warp(chain: Chain) -> bool:
    # The encoder cannot tell 4:2:0 from the planes of a picture one pixel wide.
    if chain.matrix is None or not chain.support or min(chain.size) < 2:
        return False
    fills_fit = all(len(padding.fill) in (1, 3) for padding in chain.paddings)
    return fills_fit and min(local_scale(chain)) >= ALIASING_SCALE


def _as_planar_colour(track: Track) -> tuple[Array, float, int] | None:
    """The pixel steps as a YCbCr matrix and then grey noise (sigma, seed), if that is all."""
    if any(isinstance(s, (Erase, Overlay)) for s in track.steps) or last_stage_start(track.steps):
        return None
    filters = [step for step in track.steps if isinstance(step, Filter)]
    sigma, seed = 0.0, 0
    if filters and filters[-1].op == GaussianNoise.name and filters[-1].values["grey"]:
        noise = filters.pop().values
        sigma, seed = noise["sigma"], noise["seed"]
    rgb, count = fold_matrices(filters)
    if count < len(filters):
        return None
    if rgb is None:
        return _UNCHANGED, sigma, seed
    matrix = TO_YCC @ rgb
    matrix[:, :3] = matrix[:, :3] @ FROM_YCC
    (_, by_cb, by_cr, _), (cb_by_luma, *_), (cr_by_luma, *_) = matrix.tolist()
    mixes_planes = abs(by_cb) + abs(by_cr) + abs(cb_by_luma) + abs(cr_by_luma) > 1e-6
    return None if mixes_planes else (matrix, sigma, seed)


def _paint(planes: Planes, ring: rings.Ring, fill: tuple[float, ...]) -> None:
    luma, blue, red, (width, height) = planes
    outside = rings.rasterise([ring], luma.shape[::-1], outside=True)
    outside[:, width:] = outside[:, width - 1 : width]
    outside[height:] = outside[height - 1]
    level, cb, cr = (TO_YCC @ (fill * (3 // len(fill)))).tolist()
    cv2.copyTo(np.full_like(luma, round(level)), outside, luma)
    # A block that is half padding or more takes the padding's chroma.
    blocks = cv2.threshold(halve(outside[:, :, None]), 127, 255, cv2.THRESH_BINARY)[1]
    for plane, value in ((blue, cb), (red, cr)):
        cv2.copyTo(np.full_like(plane, min(255, round(128 + value))), blocks, plane)
