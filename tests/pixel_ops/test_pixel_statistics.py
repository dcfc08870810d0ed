"""Random effects, by what can be measured of them."""

import itertools

import cv2
import numpy as np
import pytest
from pixel_support import WHITE, as_type, exactly, levels, run

from visionmill import ops

every_type = pytest.mark.parametrize("dtype", list(WHITE))


def plain(level, dtype=np.uint8, bands=3):
    return as_type(np.full((300, 400, bands), level, np.uint8), dtype)


def added(op, level=128, dtype=np.uint8, bands=3, seed=0):
    return levels(run(plain(level, dtype, bands), op, seed=seed)) - level


def correlation(first, second):
    return np.corrcoef(first.ravel(), second.ravel())[0, 1]


@every_type
@pytest.mark.parametrize("grey", [True, False])
@pytest.mark.parametrize("sigma", [2, 20])
def test_gaussian_noise_has_its_sigma_and_no_bias(dtype, grey, sigma):
    noise = added(ops.GaussianNoise(sigma=sigma / 255, grey=grey), dtype=dtype)
    assert noise.std() == pytest.approx(sigma, rel=0.02)
    assert abs(noise.mean()) < 0.02 * sigma


@every_type
def test_gaussian_noise_is_gaussian(dtype):
    noise = added(ops.GaussianNoise(sigma=25 / 255, grey=False), dtype=dtype)
    z = noise / noise.std()
    assert np.mean(z**3) == pytest.approx(0, abs=0.02)
    assert np.mean(z**4) == pytest.approx(3, abs=0.05)
    for reach, share in ((1, 0.3173), (2, 0.0455), (3, 0.0027)):
        assert np.mean(np.abs(z) > reach) == pytest.approx(share, rel=0.12)


@every_type
@pytest.mark.parametrize("bands", [2, 3, 4, 7])
def test_grey_noise_is_shared_by_the_bands_and_colour_noise_is_not(dtype, bands):
    grey = added(ops.GaussianNoise(sigma=0.05), dtype=dtype, bands=bands)
    assert np.ptp(grey, axis=2).max() < 0.01
    colour = added(ops.GaussianNoise(sigma=0.05, grey=False), dtype=dtype, bands=bands)
    assert abs(correlation(colour[:, :, 0], colour[:, :, -1])) < 0.015


@pytest.mark.parametrize(
    "op", [ops.GaussianNoise(sigma=0.05), ops.ISONoise(), ops.SaltAndPepper()], ids=repr
)
def test_noise_differs_between_pictures(op):
    fields = [added(op, seed=seed)[:, :, 0].ravel() for seed in range(12)]
    assert np.abs(np.corrcoef(fields) - np.eye(12)).max() < 0.025


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_gaussian_noise_repeats_at_no_distance_within_a_picture(dtype):
    noise = added(ops.GaussianNoise(sigma=0.05, grey=False), dtype=dtype).ravel()
    spectrum = np.fft.rfft(noise - noise.mean(), 2 * len(noise))
    by_distance = np.fft.irfft(np.abs(spectrum) ** 2)[: len(noise)]
    assert np.abs(by_distance[1:] / by_distance[0]).max() < 0.01


def test_gaussian_noise_saturates_and_does_not_wrap():
    op = ops.GaussianNoise(sigma=10 / 255)
    assert run(plain(255), op).min() > 200
    assert run(plain(0), op).max() < 55


@every_type
@pytest.mark.parametrize("level", [32, 128])
def test_iso_grain_grows_with_the_root_of_the_light(dtype, level):
    noise = added(ops.ISONoise(grain=0.06, color=0), level, dtype)
    assert noise.std() == pytest.approx(0.06 * 255 * (level / 255) ** 0.5, rel=0.02)
    assert abs(noise.mean()) < 0.15


@every_type
def test_iso_speckle_is_coloured_and_coarse(dtype):
    noise = added(ops.ISONoise(grain=0, color=0.03), dtype=dtype)
    assert noise.std() == pytest.approx(0.03 * 255, rel=0.02)
    assert abs(correlation(noise[:, :, 0], noise[:, :, 1])) < 0.025
    assert correlation(noise[:, 1:], noise[:, :-1]) == pytest.approx(0.5, abs=0.02)


@every_type
@pytest.mark.parametrize(("amount", "salt"), [(0.05, 0.5), (0.6, 0.2), (0.3, 1)])
def test_salt_and_pepper_hits_its_shares(dtype, amount, salt):
    result = levels(run(plain(128, dtype), ops.SaltAndPepper(amount=amount, salt=salt)))
    white, black = (result == 255).all(axis=2), (result == 0).all(axis=2)
    assert white.mean() == pytest.approx(amount * salt, rel=0.05)
    assert black.mean() == pytest.approx(amount * (1 - salt), rel=0.05)
    assert np.allclose(result[~white & ~black], 128)
    assert (white | black)[:150].mean() == pytest.approx(amount, rel=0.05)


@pytest.mark.parametrize(
    "op",
    [
        ops.BoxBlur(size=(3, 9)),
        ops.MedianBlur(size=(3, 5)),
        ops.MotionBlur(size=(3, 15), degrees=180),
        ops.GaussianBlur(),
        ops.Sharpen(),
        ops.Sharpness(),
        ops.Downscale(),
        ops.Downscale(blocky=True),
        ops.Downscale(scale=0.25, blocky=True),
        ops.Downscale(scale=0.5, blocky=True),
    ],
    ids=repr,
)
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_a_dot_keeps_its_place_and_its_light(op, dtype):
    y, x = np.mgrid[:96, :120]
    for seed, (dot_x, dot_y) in enumerate(itertools.product((30, 61, 88), (33, 62))):
        dot = np.rint(200 * np.exp(-((x - dot_x) ** 2 + (y - dot_y) ** 2) / 50)).astype(np.uint8)
        result = levels(run(as_type(dot, dtype), op, seed=seed))[:, :, 0]
        centre = np.average(x, weights=result), np.average(y, weights=result)
        assert centre == pytest.approx((dot_x, dot_y), abs=0.1)
        assert result.sum() == pytest.approx(dot.sum(), rel=0.04)


@pytest.mark.parametrize("sigma", [0.8, 2, 5])
def test_gaussian_blur_has_its_sigma(sigma):
    dot = np.zeros((61, 61), np.float32)
    dot[30, 30] = 1
    spread = run(dot, ops.GaussianBlur(sigma=sigma))[:, :, 0].sum(axis=0)
    assert (spread @ np.arange(-30, 31) ** 2) ** 0.5 == pytest.approx(sigma, rel=0.015)


@pytest.mark.parametrize("degrees", [0, 30, 45, -60])
def test_motion_blur_runs_counter_clockwise_at_its_angle(degrees):
    dot = np.zeros((61, 61), np.float32)
    dot[30, 30] = 1
    streak = cv2.moments(run(dot, ops.MotionBlur(size=31, degrees=exactly(degrees)))[:, :, 0])
    angle = -np.degrees(np.arctan2(2 * streak["mu11"], streak["mu20"] - streak["mu02"]) / 2)
    assert angle == pytest.approx(degrees, abs=1.5)


@every_type
@pytest.mark.parametrize("bands", [1, 2, 3, 7])
def test_a_shadow_is_one_darker_patch(dtype, bands):
    change = added(ops.Shadow(count=1, darkness=0.4), 200, dtype, bands)
    shaded = change[:, :, 0] < -1
    assert np.allclose(change[shaded], -80, atol=0.01)
    assert np.allclose(change[~shaded], 0, atol=0.01)
    assert cv2.connectedComponents(shaded.astype(np.uint8))[0] == 2


@every_type
def test_fog_has_its_density_and_is_smooth(dtype):
    fogs = np.array([added(ops.Fog(density=0.4), 0, dtype, seed=seed) for seed in range(8)])
    assert fogs.mean() / (0.9 * 255) == pytest.approx(0.4, abs=0.02)
    assert fogs[0].std() > 3
    assert np.abs(np.diff(fogs, axis=2)).max() <= 2
    assert abs(added(ops.Fog(density=0.7), 230, dtype)).max() <= 1.5


@every_type
def test_rain_has_its_drops_slant_and_brightness(dtype):
    rain = ops.Rain(drops=2, length=20, slant=exactly(30), brightness=0.5)
    result = levels(run(plain(100, dtype), rain))[:, :, 0]
    assert np.median(result) == pytest.approx(50, abs=0.01)
    count, streaks = cv2.connectedComponents((result > 60).astype(np.uint8))
    assert 20 <= count - 1 <= 24  # a few may touch
    shapes = [cv2.moments((streaks == number).astype(np.uint8)) for number in range(1, count)]
    slants = [np.degrees(np.arctan2(2 * m["mu11"], m["mu02"] - m["mu20"]) / 2) for m in shapes]
    assert np.median(slants) == pytest.approx(30, abs=3)
