"""A sample's variants, encoded, each by the fastest way that its plan allows."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from visionmill._augment import cpu
from visionmill._augment.layers import instances_of, layers_of
from visionmill._augment.planar import PlanarSource, planar_steps
from visionmill._augment.recipe import Recipe
from visionmill._augment.sources import Partners, Sources
from visionmill._codecs import jpeg
from visionmill._codecs.pictures import EncodedPicture, encode_picture, file_type_of_name
from visionmill._formats.base import Reader
from visionmill._model.instances import Instances
from visionmill._model.sample import MAIN_VIEW, Sample
from visionmill._runtime.arrays import Array, Size, to_8_bits
from visionmill._runtime.digest import digest
from visionmill._version import __version__


@dataclass(frozen=True)
class Settings:
    recipe: Recipe
    variants: int
    seed: int
    quality: int

    def digest(self, reader: Reader) -> str:
        """Everything but the sources that decides an output's bytes."""
        parts = [__version__, self.recipe.to_yaml(), self.seed, self.quality, reader.settings]
        parts += [_code_of(type(op)) for op in self.recipe._all_ops if not op._is_built_in()]
        return digest(ascii(parts).encode())


class Variant(NamedTuple):
    instances: Instances
    size: Size
    picture: bytes


def make_variants(
    sample: Sample,
    picture: EncodedPicture,
    numbers: Sequence[int],
    settings: Settings,
    partners: Partners,
) -> Iterator[Variant]:
    """In the file type that the sample's name says."""
    recipe, image = settings.recipe, sample.image
    file_type = file_type_of_name(sample.key) or picture.file_type
    may_be_planar = file_type == "jpeg" and image.dtype == np.uint8 and image.shape[2] == 3
    planes = PlanarSource(image)
    for number in numbers:
        sources = Sources(sample, partners)
        track = recipe._plan(sources, settings.seed, 0, number)._track(MAIN_VIEW)
        instances = instances_of(layers_of(track), sources, MAIN_VIEW, recipe._rules)
        if may_be_planar and (steps := planar_steps(track)):
            encoded = jpeg.encode_planes(planes.render(steps), settings.quality)
        else:
            pixels = _as_stored(cpu.render(track, sources, MAIN_VIEW), file_type, picture)
            encoded = encode_picture(pixels, file_type, settings.quality)
        yield Variant(instances, track.chain.size, encoded)


def _as_stored(pixels: Array, file_type: str, source: EncodedPicture) -> Array:
    if file_type not in ("png", "tiff") and file_type != source.file_type:
        pixels = to_8_bits(pixels)  # say, a 16-bit PNG named .jpg
    still_grey = file_type != "jpeg" and source.is_grey and (pixels == pixels[:, :, :1]).all()
    return pixels[:, :, :1] if still_grey else pixels


def _code_of(op_type: type) -> str:
    try:
        return inspect.getsource(op_type)
    except (OSError, TypeError):  # typed at a prompt
        return op_type.__qualname__
