"""The ROD dataset's `.raw` files. They have no header, so only their length tells them."""

from __future__ import annotations

import numpy as np

from visionmill._runtime.arrays import Array

SIZE = WIDTH, HEIGHT = 2880, 1856
PATTERN = "RGGB"
WHITE = 2**24 - 1
BYTES = WIDTH * HEIGHT * 3


def check_length(content: bytes) -> None:
    if len(content) != BYTES:
        raise ValueError(
            f"it has {len(content):,} bytes, and the only .raw files that are read are ROD's, of "
            f"{BYTES:,}; if it is whole, save its values as .npy"
        )


def decode(content: bytes) -> Array:
    """`H x W x 1`, from three bytes a site, the lowest first."""
    # Four bytes are read at every third, and the fourth is masked off.
    words = np.ndarray((HEIGHT, WIDTH, 1), "<u4", content + b"\0", strides=(3 * WIDTH, 3, 3))
    return np.asarray(words & np.uint32(WHITE))
