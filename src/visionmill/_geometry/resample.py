"""Every warp of pixels goes through here, so no caller needs to know OpenCV's pixel centres."""

from __future__ import annotations

from collections.abc import Callable

import cv2
import numpy as np

from visionmill._geometry import matrices, rings
from visionmill._geometry.chain import Mapping
from visionmill._geometry.distortion_maps import distortion_maps
from visionmill._geometry.halving import Patch as Patch
from visionmill._geometry.halving import reduced
from visionmill._geometry.matrices import Matrix
from visionmill._geometry.rings import Window
from visionmill._native import kernels
from visionmill._runtime.arrays import Array, Size, by_bands

# A centre that falls on the line between two pixels belongs to the later one.
_TIE_BREAK = 1e-3
_RIM = 4
_OPENCV_TYPES = (np.uint8, np.uint16, np.int16, np.float32, np.float64)


def resample(image: Array, mapping: Mapping, *, nearest: bool = False, halved: int = 0) -> Array:
    """A new `H x W x C` array of the output. What lies outside the footprint is not defined.

    halved: how often `image` has been halved already; no more than the mapping's `halvings`.
    """
    width, height = mapping.size
    left, top, right, bottom = window = rings.pixel_window(mapping.footprint, mapping.size)
    if right == 0 or not mapping.support:
        return np.zeros((height, width, image.shape[2]), image.dtype)
    patch = Patch(image) if nearest else reduced(image, mapping, halved)
    covered = resample_window(patch, mapping, window, nearest=nearest)
    if window == (0, 0, width, height):
        return covered
    margins = top, height - bottom, left, width - right
    return by_bands(lambda bands: cv2.copyMakeBorder(bands, *margins, cv2.BORDER_CONSTANT), covered)


def resample_map(values: Array, mapping: Mapping, fill: float) -> Array:
    """An `H x W` map of labels by nearest neighbour, with `fill` where no source reaches."""
    carrier = values if values.dtype in _OPENCV_TYPES else values.astype(np.float64)
    carrier = np.ascontiguousarray(carrier)[:, :, None]
    moved = resample(carrier, mapping, nearest=True)[:, :, 0].astype(values.dtype, copy=False)
    moved[rings.rasterise([mapping.footprint], mapping.size, outside=True) > 0] = fill
    return moved


def resample_window(patch: Patch, mapping: Mapping, window: Window, *, nearest: bool) -> Array:
    left, top, right, bottom = window
    size = right - left, bottom - top
    method = cv2.INTER_NEAREST if nearest else cv2.INTER_LINEAR
    if mapping.matrix is None:
        map_x, map_y = distortion_maps(patch, mapping, window, _TIE_BREAK * nearest)
        return _warp_bands(
            lambda bands: cv2.remap(bands, map_x, map_y, method, None, cv2.BORDER_REPLICATE),
            patch.pixels,
            size,
            worth_a_fourth_band=not nearest,
        )
    backward = _moved(_backward(patch, mapping.matrix), (left, top), (0, 0))
    pixels, corners = patch.pixels, _whole_corners(patch.pixels, backward, size)
    if corners is not None:
        crop, origin = _cut(pixels, corners)
        transposes = abs(backward[1]) > abs(backward[0])
        resizes = crop.shape[1::-1] != (size[::-1] if transposes else size)
        if not resizes or not (nearest or kernels.takes(crop)):
            return _rearranged(crop, corners, size, transposes)
        if not nearest:
            pixels, backward = crop, _moved(backward, (0, 0), origin)
    if not nearest and _is_rgb8(pixels) and matrices.is_affine(backward):
        return _warp_rgb8(pixels, backward, size)
    return _warp_bands(
        lambda bands: _warp(bands, backward, size, nearest=nearest),
        pixels,
        size,
        worth_a_fourth_band=not nearest,
    )


def native_warp(
    patch: Patch, mapping: Mapping, canvas: Array, hsv: kernels.Hsv | None, fill: int | None
) -> kernels.RgbWarp | None:
    """What draws an affine mapping's footprint on the whole output; None if the kernel cannot."""
    assert mapping.matrix is not None
    pixels, backward, ring = patch.pixels, _backward(patch, mapping.matrix), mapping.footprint
    if matrices.keeps_axes(backward):
        left, top, right, bottom = rings.centres_within(ring, mapping.size)
        within = _moved(backward, (left, top), (0, 0))
        if corners := _whole_corners(pixels, within, (right - left, bottom - top)):
            pixels, origin = _cut(pixels, corners)
            backward = _moved(backward, (0, 0), origin)
    return kernels.rgb_warp(pixels, backward, ring, canvas, hsv, fill)


def with_rim(pixels: Array) -> Patch:
    """A source to be warped many times, with its edges repeated once and for all."""
    rimmed = cv2.copyMakeBorder(pixels, *(_RIM,) * 4, cv2.BORDER_REPLICATE)
    return Patch(rimmed, (-_RIM, -_RIM))


def warp_rimmed(patch: Patch, backward: Matrix, out: Array) -> Array:
    """`_warp` for a source from `with_rim`, which needs none of OpenCV's slow edge handling."""
    to_patch = matrices.compose(backward, patch.from_source)
    # Chroma is sampled up to a quarter of its own pixel outside the footprint, each way.
    a, b, _, d, e, *_ = backward
    stays_on_the_rim = max(abs(a) + abs(b), abs(d) + abs(e)) / 4 <= _RIM - 1
    border = cv2.BORDER_CONSTANT if stays_on_the_rim else cv2.BORDER_REPLICATE
    return _warp(patch.pixels, to_patch, out.shape[1::-1], out=out, border=border)


def _backward(patch: Patch, forward: Matrix) -> Matrix:
    """From the output to the patch."""
    backward = matrices.invert(forward)
    is_whole = patch.origin == (0, 0) and patch.step == (1, 1)
    return backward if is_whole else matrices.compose(backward, patch.from_source)


def _moved(backward: Matrix, window_corner: Size, crop_corner: Size) -> Matrix:
    """The same mapping, from a window of the output to a crop of the pixels."""
    (u, v), (x, y), (a, b, c, d, e, f, g, h, i) = window_corner, crop_corner, backward
    c, f, i = a * u + b * v + c, d * u + e * v + f, g * u + h * v + i
    return a - x * g, b - x * h, c - x * i, d - y * g, e - y * h, f - y * i, g, h, i


def _warp(
    pixels: Array,
    backward: Matrix,
    size: Size,
    *,
    nearest: bool = False,
    out: Array | None = None,
    border: int = cv2.BORDER_REPLICATE,
) -> Array:
    """Sample `pixels` where `backward` takes each output pixel's centre."""
    # OpenCV puts pixel centres on integers; ours are on halves.
    back = -0.5 + _TIE_BREAK * nearest
    centred = matrices.compose(
        matrices.translation(0.5, 0.5), backward, matrices.translation(back, back)
    )
    matrix = np.array(centred).reshape(3, 3)
    flags = (cv2.INTER_NEAREST if nearest else cv2.INTER_LINEAR) | cv2.WARP_INVERSE_MAP
    if matrices.is_affine(backward):
        return np.asarray(cv2.warpAffine(pixels, matrix[:2], size, out, flags, border))
    return np.asarray(cv2.warpPerspective(pixels, matrix, size, out, flags, border))


def _warp_rgb8(pixels: Array, backward: Matrix, size: Size) -> Array:
    if kernels.are_here():
        out = np.empty((size[1], size[0], 3), np.uint8)
        if warp := kernels.rgb_warp(pixels, backward, rings.rectangle(0, 0, *size), out):
            kernels.run([warp])
            return out
    # The needed part gets a fourth band and a rim, each of which halves OpenCV's time.
    needed = rings.bounds(rings.transform(rings.rectangle(0, 0, *size), backward))
    height, width = pixels.shape[:2]
    left, top = max(0, int(needed[0]) - 1), max(0, int(needed[1]) - 1)
    right, bottom = min(width, int(needed[2]) + 2), min(height, int(needed[3]) + 2)
    rimmed = np.empty((bottom - top + 2, right - left + 2, 4), np.uint8)
    cv2.cvtColor(pixels[top:bottom, left:right], cv2.COLOR_RGB2RGBA, rimmed[1:-1, 1:-1])
    whole = rimmed.view(np.uint32)
    whole[:, 0], whole[:, -1] = whole[:, 1], whole[:, -2]
    whole[0], whole[-1] = whole[1], whole[-2]
    to_rimmed = matrices.compose(backward, matrices.translation(1 - left, 1 - top))
    four = _warp(rimmed, to_rimmed, size, border=cv2.BORDER_CONSTANT)
    return np.asarray(cv2.cvtColor(four, cv2.COLOR_RGBA2RGB))


def _is_rgb8(pixels: Array) -> bool:
    return bool(pixels.shape[2] == 3 and pixels.dtype == np.uint8)


def _warp_bands(
    function: Callable[[Array], Array], pixels: Array, size: Size, worth_a_fourth_band: bool
) -> Array:
    # OpenCV warps four bytes a pixel so much faster than three that converting pays.
    if _is_rgb8(pixels) and worth_a_fourth_band and pixels.size < 6 * size[0] * size[1]:
        four = function(cv2.cvtColor(pixels, cv2.COLOR_RGB2RGBA))
        return np.asarray(cv2.cvtColor(four, cv2.COLOR_RGBA2RGB))
    return by_bands(function, pixels)


def _whole_corners(pixels: Array, backward: Matrix, size: Size) -> Window | None:
    """Where the output's first and last corner lie, if it shows a crop along pixels' edges."""
    if not matrices.keeps_axes(backward):
        return None
    a, b, c, d, e, f = backward[:6]
    exact = c, f, a * size[0] + b * size[1] + c, d * size[0] + e * size[1] + f
    for value in exact:
        if (value + rings.SLACK) % 1 > 2 * rings.SLACK:
            return None
    x0, y0, x1, y1 = map(round, exact)
    height, width = pixels.shape[:2]
    is_inside = 0 <= x0 <= width and 0 <= x1 <= width and 0 <= y0 <= height and 0 <= y1 <= height
    return (x0, y0, x1, y1) if is_inside else None


def _cut(pixels: Array, corners: Window) -> tuple[Array, Size]:
    """The crop and its corner. Resampled alone, it takes no colour from what was cut away."""
    x0, y0, x1, y1 = corners
    left, right = (x0, x1) if x0 < x1 else (x1, x0)
    top, bottom = (y0, y1) if y0 < y1 else (y1, y0)
    return pixels[top:bottom, left:right], (left, top)


def _rearranged(crop: Array, corners: Window, size: Size, transposes: bool) -> Array:
    """Crops, flips, quarter turns and plain resizes, by OpenCV's faster routines for them."""
    x0, y0, x1, y1 = corners
    unturned_size = size[::-1] if transposes else size
    resizes = crop.shape[1::-1] != unturned_size
    if not (resizes or transposes or x1 < x0 or y1 < y0):
        return crop.copy()

    def arrange(bands: Array) -> Array:
        if resizes:
            bands = cv2.resize(bands, unturned_size, interpolation=cv2.INTER_LINEAR)
        if x1 < x0 or y1 < y0:
            bands = cv2.flip(bands, -1 if x1 < x0 and y1 < y0 else int(x1 < x0))
        return cv2.transpose(bands) if transposes else bands

    return by_bands(arrange, crop)
