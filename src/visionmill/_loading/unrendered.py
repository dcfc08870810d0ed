"""A made picture that waits to be rendered, so that it can go straight into its batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from visionmill._augment import cpu
from visionmill._augment.layers import Layer
from visionmill._augment.sources import Sources, pixels_at_hand
from visionmill._augment.steps import Track
from visionmill._loading.collection import about
from visionmill._runtime.arrays import Array


class Unrendered:
    """An `Encoded`. `form` is the shape and type that it will have, if those are known."""

    def __init__(
        self, track: Track, sources: Sources, view: str, layers: Sequence[Layer], keeps_type: bool
    ) -> None:
        self._track, self._sources, self._view, self._layers = track, sources, view, layers
        self.size = width, height = track.chain.size
        self.form: tuple[tuple[int, ...], np.dtype[Any]] | None = None
        for layer in layers:
            _ = layer._chain.footprint  # traced now, while that code is in the processor's cache
        if keeps_type:
            like = pixels_at_hand(sources.sample.views[view])
            self.form = (height, width, like.shape[2]), like.dtype

    def decode(self, into: Array | None = None) -> Array:
        """into: where the backend may draw; it then returns that very array."""
        sources = self._sources
        try:
            return cpu.render(self._track, sources, self._view, self._layers, into)
        except Exception as error:
            raise about(sources.sample.key, error)  # noqa: B904
        finally:
            sources.watch.switch("collate")
