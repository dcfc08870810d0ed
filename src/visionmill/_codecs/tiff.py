"""TIFF: the file type for float32 and for more than three bands."""

from __future__ import annotations

import io
from typing import Any

import numpy as np

from visionmill._runtime.arrays import PIXEL_TYPES, Array, Size

# The colour model of a picture whose every band is data, so that none is dropped as alpha.
BANDS = "bands"
MAX_SAMPLES = 2_000_000_000
_MIN_IS_BLACK, _RGB = 1, 2


def read_header(content: bytes) -> tuple[Size, int, str]:
    """Stored size, orientation and colour model."""
    page = _first_page(content)
    if page.size > MAX_SAMPLES:
        raise ValueError(f"pixels times bands is over the limit of {MAX_SAMPLES:,}")
    has_alpha = any(extra in (1, 2) for extra in page.extrasamples)
    if not _is_plain(page) or page.samplesperpixel == 3:
        colour = "RGB"
    elif page.samplesperpixel == 1:
        colour = "L"
    elif page.photometric == _RGB and page.samplesperpixel == 4 and has_alpha:
        colour = "RGBA"
    else:
        colour = "LA" if page.samplesperpixel == 2 and has_alpha else BANDS
    orientation = int(page.tags.valueof("Orientation", 1))
    return (page.imagewidth, page.imagelength), orientation if 1 <= orientation <= 8 else 1, colour


def band_count(content: bytes) -> int:
    return int(_first_page(content).samplesperpixel)


def decode(content: bytes) -> Array:
    """The first page as stored, not turned."""
    import tifffile

    page = _first_page(content)
    ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
    if max(ends) > len(content):
        raise ValueError("it is cut off")
    if not _is_plain(page):
        return _decode_with_pillow(content, "RGB")
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        if page.dtype == np.uint8 and page.photometric == _RGB and page.samplesperpixel == 3:
            return _decode_with_pillow(content, "RGB")
        raise ValueError('its compression needs an extra: run `pip install "visionmill[tiff]"`')
    pixels: Array = page.asarray(maxworkers=1)
    if page.axes.startswith("S"):
        pixels = np.moveaxis(pixels, 0, -1)
    if pixels.dtype.kind == "f":
        return pixels.astype(np.float32, copy=False)
    if pixels.dtype not in PIXEL_TYPES:
        raise ValueError(f"its samples are {pixels.dtype}, not uint8, uint16 or float")
    return pixels


def encode(image: Array) -> bytes:
    import tifffile

    bands = image.shape[2]
    file = io.BytesIO()
    tifffile.imwrite(
        file,
        image if bands > 1 else image[:, :, 0],
        photometric="rgb" if bands == 3 else "minisblack",
        planarconfig="contig" if bands > 1 else None,
        compression="zlib",
        compressionargs={"level": 1},
        metadata=None,
        maxworkers=1,
    )
    return file.getvalue()


def _first_page(content: bytes) -> Any:
    import tifffile

    return tifffile.TiffFile(io.BytesIO(content)).pages.first


def _is_plain(page: Any) -> bool:
    """Whether the samples are the pixels, rather than palette indices, ink or packed bits."""
    return page.photometric in (_MIN_IS_BLACK, _RGB) and page.bitspersample >= 8


def _decode_with_pillow(content: bytes, mode: str) -> Array:
    from PIL.TiffImagePlugin import TiffImageFile

    if _first_page(content).tags.valueof("Orientation", 1) != 1:
        # Pillow releases differ in whether they turn a TIFF as they load it.
        raise ValueError("a turned TIFF of this kind is not read; save it upright")
    return np.asarray(TiffImageFile(io.BytesIO(content)).convert(mode))
