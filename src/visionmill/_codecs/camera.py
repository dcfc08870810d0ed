"""Cameras' own RAW files, through LibRaw."""

from __future__ import annotations

import io
from typing import Any, NamedTuple

import numpy as np

from visionmill._runtime.arrays import SIZE_LIMIT, Array, within_size_limit
from visionmill._runtime.extras import import_extra

_EXIF_OF_FLIP = (1, 2, 4, 3, 5, 8, 6, 7)
_BAYER = ("RGGB", "GRBG", "GBRG", "BGGR")
_RGB_TO_XYZ = np.array(
    [[0.4125, 0.3576, 0.1804], [0.2127, 0.7152, 0.0722], [0.0193, 0.1192, 0.9503]]
)


class Exposure(NamedTuple):
    """What the sensor measured, without its masked margins and not yet turned upright."""

    values: Array  # H x W x 1 for a Bayer sensor; any other is interpolated to H x W x 3
    pattern: str | None
    black: Array | float  # for a Bayer sensor, one for each of the 2 x 2 sites
    white: float
    orientation: int  # as EXIF numbers it
    crop: tuple[int, int, int, int] | None  # x, y, width and height of the camera's own JPEG
    colour: dict[str, Any]  # under `Sensor`'s names


def read(content: bytes) -> Exposure:
    rawpy = import_extra("rawpy", "raw", "reading a camera's RAW file")
    try:
        with rawpy.RawPy() as raw:
            raw.open_buffer(io.BytesIO(content))
            if not within_size_limit(size := (raw.sizes.raw_width, raw.sizes.raw_height)):
                raise ValueError(f"it is {size[0]} x {size[1]}; {SIZE_LIMIT}")
            raw.unpack()
            return _exposure(rawpy, raw)
    except rawpy.LibRawError as error:
        said = [each.decode(errors="replace") for each in error.args if isinstance(each, bytes)]
        raise ValueError(f"LibRaw says '{' '.join(said) or error}'") from error


def _exposure(rawpy: Any, raw: Any) -> Exposure:
    sizes, colour = raw.sizes, _colour(raw)
    orientation = _EXIF_OF_FLIP[sizes.flip & 7]
    is_flat = raw.raw_type == rawpy.RawType.Flat
    if is_flat and np.shape(raw.raw_pattern) == (2, 2) and sizes.pixel_aspect == 1:
        cell = raw.raw_colors_visible[:2, :2]
        pattern = "".join(chr(raw.color_desc[index]) for index in cell.ravel())
        if pattern in _BAYER:
            values = raw.raw_image_visible[:, :, None].copy()
            black = np.array(raw.black_level_per_channel, np.float32)[cell]
            crop = _crop(sizes, values)
            return Exposure(values, pattern, black, raw.white_level, orientation, crop, colour)
    values = raw.postprocess(
        output_color=rawpy.ColorSpace.raw, output_bps=16, gamma=(1, 1), no_auto_bright=True,
        user_wb=[1, 1, 1, 1], user_flip=0, adjust_maximum_thr=0,
    )  # fmt: skip
    values = np.atleast_3d(values)
    values = values[:, :, :3] if values.shape[2] >= 3 else values.repeat(3, axis=2)
    return Exposure(values, None, 0.0, 65535.0, orientation, _crop(sizes, values), colour)


def _crop(sizes: Any, values: Array) -> tuple[int, int, int, int] | None:
    width, height = getattr(sizes, "crop_width", 0), getattr(sizes, "crop_height", 0)
    if not (width and height):
        return None
    x, y = sizes.crop_left_margin - sizes.left_margin, sizes.crop_top_margin - sizes.top_margin
    fits = 0 <= x <= values.shape[1] - width and 0 <= y <= len(values) - height
    return (x, y, width, height) if fits else None


def _colour(raw: Any) -> dict[str, Any]:
    colour: dict[str, Any] = {}
    for red, green, blue, _ in (raw.daylight_whitebalance, raw.camera_whitebalance):
        if min(red, green, blue) > 0:
            colour |= {"red_gain": red / green, "blue_gain": blue / green}
    embedded, rgb2cam = raw.color_matrix[:, :3], raw.rgb_xyz_matrix[:3] @ _RGB_TO_XYZ
    if abs(np.linalg.det(embedded)) > 1e-3:
        colour["cam2rgb"] = embedded.tolist()
    elif abs(np.linalg.det(rgb2cam)) > 1e-6:  # from LibRaw's table of camera models
        colour["cam2rgb"] = np.linalg.inv(rgb2cam / rgb2cam.sum(axis=1, keepdims=True)).tolist()
    return colour
