"""RAW partners of another shape."""

import numpy as np
import pytest
from raw_support import mosaic_sample, run

from visionmill import ops


@pytest.mark.parametrize("op", [ops.MixUp(p=1), ops.CutMix(p=1, area=0.9)], ids=lambda op: op.name)
def test_a_raw_partner_is_padded_with_black(op):
    own = mosaic_sample(np.full((40, 40), 0.02, np.float32), "RGGB", key="own")
    other = mosaic_sample(np.full((10, 40), 0.02, np.float32), "RGGB", key="other")
    assert run(own, op, partners=[other]).image.max() == pytest.approx(0.02)
