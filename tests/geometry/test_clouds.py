"""Depth, points, scene flow, projection, sampling and padding."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from link_support import centres, ruler, run
from pytest import approx

import visionmill as vm
from visionmill import flow, ops

SIZE, FOCAL, CENTRE, BASELINE = (120, 80), 200, (55, 38), 0.5
MOTION = np.array([0.3, -0.1, -1.0])


def moving_wall():
    """A slanted wall, z = 10 + x / 2, that comes nearer by `MOTION`."""
    rays = np.dstack([(centres(SIZE) - CENTRE) / FOCAL, np.ones(SIZE[::-1])])
    points = rays * (10 / (1 - rays[:, :, :1] / 2))
    later = points + MOTION
    camera = vm.Camera.from_focal(FOCAL, CENTRE)
    names = "left", "right", "left_next", "right_next"
    views = {name: vm.View(ruler(SIZE, at) / 200, camera=camera) for at, name in enumerate(names)}
    ends = later[:, :, :2] / later[:, :, 2:] * FOCAL + CENTRE
    now, then = (BASELINE * FOCAL / each[:, :, 2] for each in (points, later))
    links = {
        "flow": vm.Link("flow", "left", "left_next", ends - centres(SIZE)),
        "disparity": vm.Link("disparity", *names[:2], now, baseline=BASELINE),
        "disparity_next": vm.Link("disparity", *names[2:], then, baseline=BASELINE, on="left"),
    }
    return vm.Sample("wall", views, links=links), points


WALL, POINTS = moving_wall()


def test_points_and_scene_flow_are_those_of_the_scene():
    cloud = flow.point_cloud(WALL, motion=True)
    assert abs(cloud.points - POINTS.reshape(-1, 3)).max() < 1e-5
    assert abs(cloud.motion - MOTION).max() < 1e-5
    assert cloud.colours[:, :2] * 200 == approx(cloud.pixels + 0.5)


@pytest.mark.parametrize(
    "recipe",
    [
        vm.Recipe([ops.HorizontalFlip(p=1)]),
        vm.Recipe([ops.VerticalFlip(p=1), ops.Affine(shear_x=(9, 9), scale=1.2)]),
        vm.Recipe.named("flow", size=(90, 70)),
        vm.Recipe.named("stereo", size=(90, 70)),
    ],
)
def test_points_and_scene_flow_follow_a_recipe(recipe):
    for seed in range(8):
        plan = recipe.plan(WALL, seed=seed)
        cloud, mirror = flow.point_cloud(plan.apply(WALL), motion=True), plan.mirror("left")
        x, _, z = (cloud.points @ mirror).T
        assert len(cloud) > 4000
        assert abs(z - 10 - (x + BASELINE * (mirror[0, 0] < 0)) / 2).max() < 0.04
        assert abs(cloud.motion - MOTION @ mirror).max() < 0.004


def test_flow_that_cannot_follow_a_mirror_is_refused_and_so_is_its_scene_flow():
    partial = replace(WALL, links={name: WALL.links[name] for name in ("flow", "disparity")})
    with pytest.raises(vm.RecipeError, match=r"link 'flow' .* disparity of left_next on"):
        run(partial, ops.HorizontalFlip(p=1e-9))
    with pytest.raises(vm.InputError, match="on='left'"):
        flow.scene_flow(partial)
    with pytest.raises(vm.RecipeError, match="one stereo pair of 'wall' and not another"):
        run(WALL, ops.OnViews(views=["left", "right"], ops=[ops.VerticalFlip()]))


def test_teddy_lifts_as_opencv_lifts_it(shared):
    sample = vm.open(shared / "flow/middlebury-teddy")[0]
    link = sample.links["disparity"]
    # From its calib.txt: f 1500, centre (199, 187) on whole pixels, baseline 80, doffs 52.
    q = np.array([[1, 0, 0, -199], [0, 1, 0, -187], [0, 0, 0, 1500], [0, 0, 1 / 80, 52 / 80]])
    due = cv2.reprojectImageTo3D(link.values, q)[link.valid]
    assert abs(flow.point_cloud(sample).points * 80 / link.baseline - due).max() < 0.01


def test_unknown_disparity_gives_no_points_and_flow_displaces_the_rest():
    depth = flow.disparity_to_depth([[10, 0], [np.nan, 50]], 100, 2)
    assert depth.tolist() == [[20, 0], [0, 4]]
    assert flow.disparity_to_depth([0, 5], 100, 2, valid=[1, 0], offset=10).tolist() == [20, 0]
    cloud = flow.depth_to_points(depth, 100)
    assert cloud.points == approx(np.array([[-0.1, -0.1, 20], [0.02, 0.02, 4]]))
    assert cloud.pixels.tolist() == [[0, 0], [1, 1]]
    shifted = flow.depth_to_points(depth, 100, flow=np.tile((10, 0), (2, 2, 1)))
    assert shifted.points - cloud.points == approx(np.array([[2, 0, 0], [0.4, 0, 0]]))


def test_projection_undoes_lifting_for_any_batch_shape():
    camera = WALL.views["left"].camera
    seen = flow.project(POINTS.reshape(2, 4, 10, 120, 3), camera, size=SIZE)
    assert abs(seen.pixels.reshape(80, 120, 2) - centres(SIZE)).max() < 1e-9
    assert seen.inside.all() and not seen.behind.any()
    assert flow.project(np.zeros((0, 3)), camera).pixels.shape == (0, 2)


def test_projection_flags_and_clips():
    points = [[0, 0, 5], [9, -9, 1], [1, 1, -2], [1, 1, 0]]
    seen = flow.project(points, 100, size=(640, 480), clip=True)
    assert (
        seen.pixels[:2].tolist() == [[320, 240], [639.5, 0.5]] and np.isnan(seen.pixels[2:]).all()
    )
    assert seen.behind.tolist() == [0, 0, 1, 1] and seen.inside.tolist() == [1, 0, 0, 0]


def test_sampling_is_seeded_limited_and_keeps_rows_together():
    cloud = flow.point_cloud(WALL, motion=True)
    some = flow.sample_points(cloud, 500, seed=1, max_depth=10)
    assert len(np.unique(some.pixels, axis=0)) == 500 and some.points[:, 2].max() <= 10
    assert some.points == approx(POINTS[some.pixels[:, 1], some.pixels[:, 0]], abs=1e-5)
    assert (flow.sample_points(cloud, 500, seed=1, max_depth=10).pixels == some.pixels).all()
    assert (flow.sample_points(cloud, 500, seed=2, max_depth=10).pixels != some.pixels).any()
    repeated = flow.sample_points(cloud[:7], 20, seed=0)
    assert len(repeated) == 20 and len(np.unique(repeated.pixels, axis=0)) == 7


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 16), st.sampled_from([0, "edge"]))
def test_padding_is_undone(width, height, multiple, fill):
    values = ruler((width, height))
    padded = flow.pad(values, size=(20, 5), multiple=multiple, fill=fill)
    for side, least in zip(padded.valid.shape, (max(height, 5), max(width, 20)), strict=True):
        assert side % multiple == 0 and least <= side < least + multiple
    assert (padded.unpad(padded.values) == values).all()
    assert padded.unpad(padded.valid).all() and padded.valid.sum() == width * height
    assert (padded.values[~padded.valid][:, 2] == (fill == "edge")).all()


def test_a_padded_sample_gives_its_links_back_exactly():
    plan = vm.Recipe([ops.Pad(multiple=64)]).plan(WALL, seed=0)
    for name, link in plan.apply(WALL).links.items():
        assert link.size == (128, 128) and link.valid.sum() == 120 * 80
        back = plan.invert_link(link)
        assert back.valid.all() and (back.values == WALL.links[name].values).all()


@pytest.mark.parametrize(
    ("call", "fault"),
    [
        (lambda: flow.disparity_to_depth([1], -5, 1), "focal must be a positive"),
        (lambda: flow.depth_to_points(np.ones((2, 2)), np.eye(3)), "wrap a matrix"),
        (lambda: flow.depth_to_points(np.ones((2, 2)), 5, flow=np.ones((2, 2))), "H x W x 2"),
        (lambda: flow.project([1, 2, 3], 100), "give size"),
        (lambda: flow.project([1, 2], 100, size=(4, 4)), "x 3"),
        (lambda: flow.point_cloud(WALL, view="right"), "neither disparity nor a depth"),
        (lambda: flow.sample_points(flow.point_cloud(WALL), 5, seed=0, max_depth=1), "none of"),
        (lambda: flow.pad(np.ones((2, 2), np.uint8), fill=-1), "uint8 holds"),
        (lambda: flow.pad(np.ones((2, 2)), multiple=0), "whole number"),
        (lambda: flow.pad(np.ones((2, 2)), multiple=4).unpad(np.ones((2, 4, 4))), r"\(4, 4\)"),
    ],
)
def test_wrong_calls_are_named(call, fault):
    with pytest.raises(vm.VisionmillError, match=fault):
        call()
