import numpy as np

import visionmill as vm

WHITE = {np.uint8: 255, np.uint16: 65535, np.float32: 1}


def run(image, *ops, seed=0):
    return vm.Recipe(ops)(vm.Sample.from_arrays(image), seed=seed).image


def as_type(image, dtype):
    """The same picture as a uint8 one, in another type."""
    if dtype == np.float32:
        return image / np.float32(255)
    return image.astype(dtype) * dtype(WHITE[dtype] // 255)


def levels(image):
    """Values on the scale of 0 to 255, whatever the type."""
    return image.astype(float) * 255 / WHITE[image.dtype.type]


def speckled(height, width, bands, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, bands), np.uint8)


def exactly(value):
    return value, value
