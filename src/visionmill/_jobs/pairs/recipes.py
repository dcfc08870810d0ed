"""What the recipe `default` stands for on pairs, which it would turn out of rectification."""

from __future__ import annotations

import functools

from visionmill._augment.ops import HorizontalFlip
from visionmill._augment.recipe import Recipe
from visionmill._model.sample import Sample
from visionmill._runtime.arrays import Size


def default_for(sample: Sample, size: int | None) -> Recipe:
    """`flow` or `stereo`, at the sample's own size unless one is asked for."""
    is_stereo = "right" in sample.views or any(
        link.kind == "disparity" for link in sample.links.values()
    )
    # KITTI 2012 lacks the second disparity, which takes flow over to the right camera.
    mirrors = not (is_stereo and "flow" in sample.links and "disparity_next" not in sample.links)
    own = next(iter(sample.views.values())).size
    return _named("stereo" if is_stereo else "flow", own if size is None else size, mirrors)


@functools.lru_cache(maxsize=64)
def _named(name: str, size: int | Size, mirrors: bool) -> Recipe:
    recipe = Recipe.named(name, size=size)
    return Recipe([op for op in recipe.ops if mirrors or not isinstance(op, HorizontalFlip)])
