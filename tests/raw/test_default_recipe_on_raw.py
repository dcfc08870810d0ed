"""The default recipe, which `augment` and `preview` run when none is named."""

import numpy as np
import pytest
from raw_support import mosaic_sample

import visionmill as vm


def test_a_dim_mosaic_is_neither_drowned_nor_erased():
    dim = mosaic_sample(np.full((96, 96), 0.03, np.float32), "RGGB")
    for seed in range(12):
        made = vm.Recipe.named("default")(dim, seed=seed)
        assert made.image[24:72, 24:72].mean() == pytest.approx(0.03, rel=0.25)
