"""A run of ops that is folded into one pass gives what the ops give one at a time."""

import itertools

import numpy as np
import pytest
from pixel_support import WHITE, as_type, exactly, levels, run, speckled

from visionmill import ops
from visionmill._augment import filters

TABLES = [
    ops.Brightness(factor=1.37),
    ops.BrightnessContrast(brightness=exactly(-0.13), contrast=exactly(0.21)),
    ops.Gamma(gamma=0.7),
    ops.Posterize(bits=5),
    ops.Solarize(threshold=0.6),
    ops.Invert(),
]
INSIDE_THE_RANGE = [
    ops.Brightness(factor=0.8),
    ops.BrightnessContrast(brightness=exactly(0.1), contrast=exactly(-0.3)),
    ops.Saturation(factor=0.5),
    ops.Grayscale(),
]
CLIPPING = [
    ops.Brightness(factor=1.4),
    ops.Saturation(factor=1.4),
    ops.RGBShift(red=exactly(0.2), green=exactly(-0.2), blue=0),
    ops.ColorTwist(
        brightness=exactly(0.1), contrast=exactly(0.1), hue=exactly(30), saturation=0, value=0
    ),
]


def one_at_a_time(image, chain):
    for op in chain:
        image = run(image, op)
    return image


@pytest.mark.parametrize("bands", [1, 2, 3, 4, 7])
def test_tables_fold_to_the_same_bytes(bands):
    image = speckled(31, 47, bands)
    for chain in [*itertools.product(TABLES, repeat=2), TABLES, TABLES[::-1]]:
        assert np.array_equal(run(image, *chain), one_at_a_time(image, chain)), chain


@pytest.mark.parametrize("bands", [1, 2, 3, 4, 7])
def test_a_table_may_differ_by_band(bands):
    image = speckled(31, 47, bands)
    table = speckled(1, 256, bands, seed=1)
    expected = np.dstack([table[0, :, band][image[:, :, band]] for band in range(bands)])
    assert np.array_equal(filters.look_up(image, table), expected)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(np.uint8, 2), (np.uint16, 4 / 257), (np.float32, 1e-3)]
)
def test_matrices_fold_to_within_the_rounding_that_they_skip(dtype, tolerance):
    image = as_type(speckled(31, 47, 3), dtype)
    for chain in itertools.product(INSIDE_THE_RANGE + CLIPPING, repeat=3):
        difference = levels(run(image, *chain)) - levels(one_at_a_time(image, chain))
        assert np.abs(difference).max() <= tolerance, chain


@pytest.mark.parametrize("dtype", list(WHITE))
@pytest.mark.parametrize("bands", [1, 4])
def test_levels_that_are_matrices_on_rgb_still_work_on_other_bands(dtype, bands):
    image, chain = as_type(speckled(9, 9, bands), dtype), INSIDE_THE_RANGE[:2]
    assert np.array_equal(run(image, *chain), one_at_a_time(image, chain))


def test_tables_matrices_and_other_ops_keep_their_order():
    image = as_type(speckled(31, 47, 3), np.float32)
    chain = [*TABLES[:3], ops.BoxBlur(size=3), *INSIDE_THE_RANGE[:3], ops.Invert(), *CLIPPING]
    assert np.abs(run(image, *chain) - one_at_a_time(image, chain)).max() < 1e-5


@pytest.mark.parametrize(
    ("chain", "one_pass"),
    [(TABLES, "look_up"), ([*INSIDE_THE_RANGE[::-1], CLIPPING[-1]], "transform_colours")],
)
def test_a_run_goes_over_the_picture_once(monkeypatch, chain, one_pass):
    image, passes = speckled(31, 47, 3), []
    for name in ("look_up", "transform_colours", "_apply"):

        def counted(pixels, *rest, name=name, real=getattr(filters, name)):  # noqa: B008
            passes.extend([name] * (pixels.shape == image.shape))
            return real(pixels, *rest)

        monkeypatch.setattr(filters, name, counted)
    run(image, *chain)
    assert passes == [one_pass]
