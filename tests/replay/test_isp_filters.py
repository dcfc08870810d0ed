"""The ops and the torch functions, against the published formulas written out pixel by pixel."""

import colorsys
import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import visionmill as vm
from visionmill import isp, ops

torch = pytest.importorskip("torch")
each_filter = pytest.mark.parametrize("function", isp.FILTERS, ids=lambda each: each.name)


def luminance(pixel):
    return 0.27 * pixel[0] + 0.67 * pixel[1] + 0.06 * pixel[2]


def denoised(image, y, x, strength):
    luma, (height, width) = image @ [0.299, 0.587, 0.114], image.shape[:2]

    def patch(y, x):
        return luma[np.ix_(np.arange(y - 2, y + 3) % height, np.arange(x - 2, x + 3) % width)]

    places = list(itertools.product(range(y - 5, y + 6), range(x - 5, x + 6)))
    distances = [np.linalg.norm(patch(y, x) - patch(*place)) for place in places]
    weights = np.exp(-np.array(distances) / (strength + 1e-8))
    return np.average([image[v % height, u % width] for v, u in places], 0, weights)


def by_the_formula(name, image, y, x, values):
    pixel, p = image[y, x], values[0]
    if name == "sharpen":
        is_inside = 0 < y < image.shape[0] - 1 and 0 < x < image.shape[1] - 1
        around = image[y - 1 : y + 2, x - 1 : x + 2].sum(axis=(0, 1))
        return p * pixel + (1 - p) * (around + 4 * pixel) / 13 if is_inside else pixel
    if name == "saturation":
        h, s, v = colorsys.rgb_to_hsv(*pixel)
        raised = colorsys.hsv_to_rgb(h, s + 0.8 * (1 - s) * (0.5 - abs(0.5 - v)), v)
        return (1 - p) * pixel + p * np.array(raised)
    light = luminance(pixel)
    return {
        "exposure": lambda: pixel * 2**p,
        "gamma": lambda: np.maximum(pixel, 0.001) ** p,
        "color_matrix": lambda: [row @ pixel / row.sum() for row in values.reshape(3, 3)],
        "denoise": lambda: denoised(image, y, x, p),
        "tone": lambda: (
            8
            / values.sum()
            * sum(v * np.clip(pixel - i / 8, 0, 1 / 8) for i, v in enumerate(values))
        ),
        "contrast": lambda: (
            (1 - p) * pixel + p * pixel * (0.5 - 0.5 * math.cos(math.pi * light)) / (light + 1e-6)
        ),
        "desaturate": lambda: (1 - p) * pixel + p * light,
        "white_balance": lambda: pixel * values / (1e-5 + luminance(values)),
    }[name]()


def op_with(name, values):
    values, both = values.tolist(), (float(values[0]),) * 2
    return {
        "exposure": lambda: ops.ISPExposure(stops=both),
        "gamma": lambda: ops.ISPGamma(gamma=both),
        "color_matrix": lambda: ops.ISPColorMatrix(matrix=values),
        "sharpen": lambda: ops.ISPSharpen(factor=both),
        "denoise": lambda: ops.ISPDenoise(strength=both),
        "tone": lambda: ops.ISPTone(slopes=values),
        "contrast": lambda: ops.ISPContrast(amount=both),
        "saturation": lambda: ops.ISPSaturation(amount=both),
        "desaturate": lambda: ops.ISPDesaturate(amount=both),
        "white_balance": lambda: ops.ISPWhiteBalance(green=values[1], blue=values[2]),
    }[name]()


def inputs(function, seed, height, width):
    random = np.random.default_rng(seed)
    values = function.parameters(torch.tensor(random.normal(size=(2, function.count))))
    return torch.tensor(random.random((2, 3, height, width))), values


@each_filter
@settings(max_examples=5)
@given(seed=st.integers(0, 10**6), height=st.integers(1, 5), width=st.integers(3, 6))
def test_op_and_function_follow_the_formula(function, seed, height, width):
    images, values = inputs(function, seed, height, width)
    results = function(images, values).permute(0, 2, 3, 1).numpy()
    for image, row, result in zip(
        images.permute(0, 2, 3, 1).numpy(), values.numpy(), results, strict=True
    ):
        due = [by_the_formula(function.name, image, *at, row) for at in np.ndindex(height, width)]
        due = np.clip(due, 0, 1).reshape(image.shape)
        assert np.allclose(result, due, atol=1e-9)
        recipe = vm.Recipe([op_with(function.name, row)])
        assert np.allclose(
            recipe(vm.Sample.from_arrays(image.astype(np.float32))).image, due, atol=2e-5
        )


@each_filter
def test_op_and_function_agree_on_a_photo(function, coco128):
    image = vm.open(coco128)[0].image[100:164, 200:280] / np.float32(255)
    values = inputs(function, 3, 1, 1)[1][:1]
    by_op = vm.Recipe([op_with(function.name, values[0].numpy())])(vm.Sample.from_arrays(image))
    by_torch = function(torch.tensor(image).permute(2, 0, 1)[None], values)[0].permute(1, 2, 0)
    assert np.abs(by_op.image - by_torch.numpy()).max() < 1e-4 < np.abs(by_op.image - image).max()


@each_filter
def test_gradients(function):
    images, values = (each.requires_grad_() for each in inputs(function, 1, 3, 4))
    assert torch.autograd.gradcheck(function, (images, values), fast_mode=function is isp.denoise)


@each_filter
@pytest.mark.parametrize("level", [0, 0.5, 1])
def test_flat_ground_has_finite_gradients(function, level):
    images = torch.full((1, 3, 4, 4), float(level), requires_grad=True)
    outputs = torch.zeros(1, function.count, requires_grad=True)  # the matrix's rows sum to zero
    result = function(images, function.parameters(outputs))
    result.sum().backward()
    assert all(each.isfinite().all() for each in (result, images.grad, outputs.grad))


def test_the_published_order_and_ranges():
    ends = [(-3.5, 3.5), (1 / 3, 3), (-2, 2), (0, 10), (0, 1), (0.5, 2), (-1, 1), (0, 1), (0, 1)]
    assert [each.count for each in isp.FILTERS] == [1, 1, 9, 1, 1, 8, 1, 1, 1, 3]
    for function, due in zip(isp.FILTERS, [*ends, np.exp([-0.5, 0.5])], strict=True):
        outputs = torch.tensor([[-50.0], [50.0]]).expand(2, function.count)
        assert np.allclose(function.parameters(outputs)[:, -1], due)
        assert np.allclose((function.low, function.high), due)
    assert isp.gamma.parameters(torch.zeros(1, 1)) == 1
    assert isp.white_balance.parameters(torch.ones(1, 3))[0, 0] == 1


def test_one_number_serves_a_batch_and_clipping_is_optional():
    images = torch.full((2, 3, 2, 2), 0.75)
    assert (isp.exposure(images, 1) == 1).all() and (
        isp.exposure(images, 1, clip=False) == 1.5
    ).all()
    assert isp.exposure(images, [-1, 0])[:, 0, 0, 0].tolist() == [0.375, 0.75]


def test_wrong_shapes_and_ranges_are_named():
    with pytest.raises(vm.UsageError, match=r"B x 3 x H x W, not \(2, 4, 4, 3\)"):
        isp.gamma(torch.zeros(2, 4, 4, 3), 1)
    with pytest.raises(vm.UsageError, match=r"2 x 8 parameters, not \(2, 7\)"):
        isp.tone(torch.zeros(2, 3, 4, 4), torch.ones(2, 7))
    with pytest.raises(vm.RecipeError, match=r"between -3\.5 and 3\.5"):
        ops.ISPExposure(stops=4)


def test_mixed_precision_keeps_dark_values_and_finite_gradients():
    dark = torch.rand(1, 3, 8, 8, generator=torch.Generator().manual_seed(0)) / 50
    with torch.autocast("cpu"):
        assert torch.equal(vm.isp.color_matrix(dark, torch.eye(3).flatten()), dark)
    outputs = torch.full((1, 1), -30.0, dtype=torch.float16, requires_grad=True)
    result = vm.isp.denoise(dark.half(), vm.isp.denoise.parameters(outputs))
    result.float().mean().backward()
    assert result.dtype == torch.float16 and outputs.grad.isfinite().all()
