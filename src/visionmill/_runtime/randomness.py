"""Randomness as a function of a key, so that no draw depends on order, worker or machine."""

from __future__ import annotations

import random
from hashlib import blake2b
from typing import Any

import numpy as np

_BLOCK_BITS = 512


def derive_key(*parts: int | str | bytes) -> bytes:
    """A stable digest of the parts. Unlike `hash()`, it is the same in every process."""
    return blake2b(ascii(parts).encode(), digest_size=16).digest()


class KeyedRandom(random.Random):
    """A `random.Random` whose stream is BLAKE2b of (key, counter)."""

    def __init__(self, key: bytes) -> None:
        # The base initialiser would only seed a Mersenne Twister that is never read.
        self.key = key
        self.gauss_next = None
        self._counter = 0
        self._pool = 0
        self._pool_bits = 0

    def getrandbits(self, k: int, /) -> int:
        while self._pool_bits < k:
            block = blake2b(self._counter.to_bytes(8, "little") + self.key).digest()
            self._pool |= int.from_bytes(block, "little") << self._pool_bits
            self._pool_bits += _BLOCK_BITS
            self._counter += 1
        bits = self._pool & ((1 << k) - 1)
        self._pool >>= k
        self._pool_bits -= k
        return bits

    def random(self) -> float:
        return self.getrandbits(53) * 2.0**-53

    def new_seed(self) -> int:
        """A seed for `array_generator`, small enough to survive any JSON reader."""
        return self.getrandbits(52)

    def seed(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("a keyed generator cannot be reseeded")


def array_generator(seed: int) -> np.random.Generator:
    """A counter-based NumPy generator, for draws that fill arrays."""
    return np.random.Generator(np.random.Philox(key=seed))
