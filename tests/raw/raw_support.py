"""The published formulas in plain NumPy, and RAW files made without the package."""

import numpy as np
import tifffile

import visionmill as vm

PATTERNS = ("RGGB", "GRBG", "GBRG", "BGGR")
LEVELS = {"R": 0.2, "G": 0.5, "B": 0.8}


def sensor_of(sample):
    return sample.views["image"].sensor


def run(sample, *ops, seed=0, **options):
    return vm.Recipe(ops, min_visible=0)(sample, seed=seed, **options)


def by_the_formulas(image, sensor):
    x = image / (1 if image.dtype == np.float32 else np.iinfo(image.dtype).max)
    x = 0.5 - np.sin(np.arcsin(1 - 2 * x.astype(float)) / 3)
    x = np.maximum(x, 1e-8) ** 2.2 @ np.linalg.inv(sensor.cam2rgb).T
    gains = np.array([1 / sensor.red_gain, 1, 1 / sensor.blue_gain]) / sensor.rgb_gain
    mask = (np.maximum(x.mean(axis=2, keepdims=True) - 0.9, 0) / 0.1) ** 2
    return (x * np.maximum(mask + (1 - mask) * gains, gains)).clip(0, 1) * sensor.brightness


def colours(pattern, height, width):
    """Each site's letter."""
    return np.tile(np.array(list(pattern)).reshape(2, 2), (height, width))[:height, :width]


def sampled(image, pattern):
    """`H x W`: of three bands, the one that each site sees."""
    band = np.vectorize("RGB".index)(colours(pattern, *image.shape[:2]))
    return np.take_along_axis(image, band[:, :, None], axis=2)[:, :, 0]


def packed(flat, pattern):
    row, column = divmod(pattern.index("R"), 2)
    return np.dstack([flat[row ^ y :: 2, column ^ x :: 2] for y in (0, 1) for x in (0, 1)])


def flat_of(sample):
    sensor, image = sensor_of(sample), sample.image
    if not sensor.packed:
        return image[:, :, 0]
    row, column = divmod(sensor.pattern.index("R"), 2)
    flat = np.empty((2 * len(image), 2 * image.shape[1]), image.dtype)
    for band in range(4):
        flat[row ^ band // 2 :: 2, column ^ band % 2 :: 2] = image[:, :, band]
    return flat


def mosaic_sample(flat, pattern, pack=False, boxes=(), key="mosaic"):
    boxes = np.reshape(boxes, (-1, 4)) / (1 + pack)
    instances = vm.Instances(boxes=boxes, classes=[0] * len(boxes))
    sensor = vm.Sensor(pattern=pattern, packed=pack)
    pixels = packed(flat, pattern) if pack else flat
    return vm.Sample(key, {"image": vm.View(pixels, instances, sensor=sensor)})


def bright_box(image, above):
    rows, columns = np.nonzero(np.atleast_3d(image).max(axis=2) > above)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def write_dng(path, counts, pattern="RGGB", *, orientation=1, margins=(0, 0), crop=None):
    """Black is 256 and white 4095. The margins, left and top, are masked sites at 4095."""
    left, top = margins
    stored = np.pad(counts, ((top, 0), (left, 0)), constant_values=4095).astype(np.uint16)
    tags = [
        (274, "H", 1, orientation),
        (33421, "H", 2, (2, 2)),
        (33422, "B", 4, tuple(map("RGB".index, pattern))),
        (50706, "B", 4, (1, 4, 0, 0)),
        (50708, "s", 0, "Test camera"),
        (50714, "H", 1, 256),
        (50717, "H", 1, 4095),
        (50721, "2i", 9, [n for v in (7, -1, -1, -5, 13, 2, -1, 2, 6) for n in (v, 10)]),
        (50728, "2I", 3, (1, 2, 1, 1, 2, 3)),
        (50829, "I", 4, (top, left, *stored.shape)),
    ]
    if crop:
        tags += [(50719, "I", 2, crop[:2]), (50720, "I", 2, crop[2:])]
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(
        path, stored, photometric=32803, metadata=None, extratags=[(*tag, True) for tag in tags]
    )
