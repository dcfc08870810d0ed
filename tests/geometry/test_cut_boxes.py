"""Bare boxes that a frame cuts, against shapely's intersection of the same shapes."""

import numpy as np
import shapely
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from pytest import approx

from visionmill._geometry import bare_boxes, matrices
from visionmill._geometry.chain import Chain
from visionmill._geometry.moves import Warp

# On a coarse grid, corners of frames often fall exactly on outlines, and edges on each other.
PLACES = st.integers(-2, 12).map(lambda step: 10.0 * step) | st.floats(-20, 120, width=32)
SIDES = st.integers(1, 12).map(lambda step: 10.0 * step) | st.floats(0.5, 200, width=32)
TURNS = st.sampled_from([45, 30, -135]) | st.floats(1, 89) | st.floats(-179, -91)


@settings(max_examples=200)
@given(
    rule=st.sampled_from(["rounded", "ellipse", "corners"]),
    boxes=st.lists(st.tuples(PLACES, PLACES, SIDES, SIDES), min_size=1, max_size=6),
    crop=st.tuples(st.integers(0, 4), st.integers(0, 4), st.integers(1, 12), st.integers(1, 12)),
    degrees=TURNS,
    stretch=st.sampled_from([1.0, -1.0, 0.3, 4.0]),
)
def test_a_cut_box_is_its_shape_within_every_frame(rule, boxes, crop, degrees, stretch):
    x, y, width, height = (10 * each for each in crop)
    cropping = Warp(matrices.translation(-x, -y), (width, height))
    turn = matrices.compose(
        matrices.translation(-width / 2, -height / 2),
        matrices.scaling(stretch, 1),
        matrices.rotation(degrees),
        matrices.translation(40, 30),
    )
    corners = np.array(boxes, np.float32)
    corners[:, 2:] += corners[:, :2]
    chain = Chain((100, 90), [cropping, Warp(turn, (80, 60))])
    assume(chain.support)
    found = bare_boxes.move_boxes(corners, chain, rule)
    a, b, c, d, e, f = turn[:6]
    for (*box, share), outline in zip(found, bare_boxes.outlines(corners, rule), strict=True):
        whole = shapely.Polygon(outline)
        seen = whole & shapely.box(0, 0, 100, 90) & shapely.box(x, y, x + width, y + height)
        seen = shapely.transform(seen, lambda at: (at - (x, y)) @ [[a, d], [b, e]] + (c, f))
        seen &= shapely.box(0, 0, 80, 60)
        assert share == approx(seen.area / abs(stretch) / whole.area, abs=1e-4)
        if 1e-3 < share < 1 - 1e-6:
            assert box == approx(seen.bounds, abs=1e-2)
