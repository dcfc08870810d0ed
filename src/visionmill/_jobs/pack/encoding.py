"""One sample's record: what a worker does."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash

from visionmill._codecs.pictures import AbsentPicture, EncodedPicture
from visionmill._formats.base import MAX_CLASSES
from visionmill._formats.pack import record
from visionmill._formats.pack.files import crc32c
from visionmill._formats.pack.index import Summary
from visionmill._jobs.pack.origin import Origin
from visionmill._jobs.pack.shrinking import decoded
from visionmill._model.sample import Sample, View
from visionmill._runtime.errors import InputError, Problem


class Packed(NamedTuple):
    content: bytes
    size: int  # of the content, which a cluster's driver does not get
    crc32c: int
    digest: int
    source_digest: int
    arrays: bool
    summary: Summary
    has_links: bool

    @classmethod
    def of(cls, content: bytes, sample: Sample, source_digest: int) -> Packed:
        arrays = any(map(record.holds_arrays, sample.views.values()))
        digest = xxhash.xxh3_64_intdigest(content)
        summary, has_links = Summary.of(sample), bool(sample.links)
        return cls(
            content,
            len(content),
            crc32c(content),
            digest,
            source_digest,
            arrays,
            summary,
            has_links,
        )


class Glance(NamedTuple):
    """What a record would be, to compare it with the pack's."""

    digest: int
    source_digest: int
    has_labels: bool


@dataclass(frozen=True)
class Encoder:
    origin: Origin
    decoded: bool
    max_size: int | None

    def __call__(self, at: int) -> tuple[Packed | None, list[Problem]]:
        try:
            sample, problems = self.origin.load(at)
            return self._pack(sample, self.origin.keys[at]), problems
        except InputError as error:
            if not error.file:
                error = InputError(error.cause, file=self.origin.name(at), kind=error.kind)
            return None, [error.problem]

    def glance(self, at: int) -> Glance | Problem:
        packed, problems = self(at)
        if packed is None:
            return problems[0]
        has_labels = bool(packed.summary.classes or packed.summary.labels or packed.has_links)
        return Glance(packed.digest, packed.source_digest, has_labels)

    def _pack(self, sample: Sample, key: str) -> Packed:
        source_digest = _digest_of_picture(next(iter(sample.views.values())))
        if self.decoded:
            sample = decoded(sample, self.max_size)
        for view in sample.views.values():
            if isinstance(view.pixels, EncodedPicture):
                view.pixels.check_ending()
        try:
            content = record.encode(sample, raw_maps=self.decoded)
            packed = Packed.of(content, sample, source_digest)
        except (RecursionError, TypeError, ValueError) as error:
            raise InputError(f"its labels or attributes cannot be stored: {error}") from error
        if packed.summary.key != key:
            raise InputError("its key changed between two reads; the samples must hold still")
        count = len(self.origin.catalogue.names) or MAX_CLASSES
        for used in (*packed.summary.classes, *packed.summary.labels):
            if not 0 <= used < count:
                cause = f"it has class {used}, but classes run from 0 to {count - 1}"
                raise InputError(cause, kind="unknown-class")
        return packed


def _digest_of_picture(view: View) -> int:
    """It tells an edited sample from another of the same name. 0 stands for no picture."""
    if isinstance(view.pixels, AbsentPicture):
        return 0
    if isinstance(view.pixels, EncodedPicture):
        return xxhash.xxh3_64_intdigest(view.pixels.content)
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(view.image).data)
