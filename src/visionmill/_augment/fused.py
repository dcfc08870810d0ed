"""The native way for training recipes: warp, HSV and padding in one pass for each source."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from visionmill._augment import hexcone
from visionmill._augment.filters import apply_filters
from visionmill._augment.layers import Layer, is_collage, layers_of
from visionmill._augment.op import PixelOp, check_partner
from visionmill._augment.ops.colour import HSV
from visionmill._augment.painting import fill_values
from visionmill._augment.sources import Sources, pixels_at_hand, pixels_for
from visionmill._augment.steps import Filter, Track
from visionmill._geometry import matrices
from visionmill._geometry.chain import Chain
from visionmill._geometry.halving import reduced
from visionmill._geometry.moves import Fill
from visionmill._geometry.resample import draw_natively
from visionmill._native import kernels
from visionmill._runtime.arrays import Array


def render(
    track: Track, layers: Sequence[Layer], sources: Sources, view: str, into: Array | None
) -> Array | None:
    """For a track of one stage. None if it takes more than the kernel does."""
    chain, filters = track.chain, [step for step in track.steps if isinstance(step, Filter)]
    last = [filters.pop()] if filters and PixelOp._named(filters[-1].op)._final else []
    hsv = _as_hsv(filters)
    if hsv is None or len(chain.paddings) > 1 or not is_collage(track):
        return None
    layers = layers or layers_of(track)
    seen = [layer for layer in layers if layer._chain.support]
    if not seen or not all(_is_affine(layer._chain) for layer in seen):
        return None
    if not filters and len(layers) == 1 and _only_copies(chain):
        return None
    own = pixels_at_hand(sources.view(track, view))
    shape = *chain.size[::-1], 3
    fits = into is not None and not last and into.shape == shape and kernels.takes(into)
    canvas = into if fits and into is not None else np.empty(shape, np.uint8)
    if not (kernels.takes(own) and kernels.takes(canvas)):
        return None
    for layer in layers[1:]:
        check_partner(track, own, layer.key, pixels_at_hand(sources.view(layer._track, view)))
    fill: Sequence[int] | None = _levels(chain.paddings[0].fill if chain.paddings else (0,))
    for layer in seen:
        image, halved = pixels_for(sources.view(layer._track, view), layer._chain)
        patch = reduced(image, layer._chain, halved)
        if not draw_natively(patch, layer._chain, canvas, hsv, fill):
            return None
        fill = None
    return apply_filters(canvas, last) if last else canvas


def _as_hsv(filters: list[Filter]) -> kernels.Hsv | None:
    if not filters:
        return kernels.SAME_COLOURS
    if len(filters) > 1 or filters[0].op != HSV.name:
        return None
    return hexcone.factors(**filters[0].values)


def _is_affine(chain: Chain) -> bool:
    return chain.matrix is not None and matrices.is_affine(chain.matrix)


def _only_copies(chain: Chain) -> bool:
    """Crops, flips and quarter turns, which OpenCV does without sampling."""
    assert chain.matrix is not None
    a, b, c, d, e, f = chain.matrix[:6]
    return abs(a) + abs(b) == 1 == abs(d) + abs(e) and c % 1 == 0 == f % 1


@functools.lru_cache
def _levels(fill: Fill) -> list[int]:
    levels: list[int] = fill_values(fill, np.empty((0, 0, 3), np.uint8)).tolist()
    return levels
