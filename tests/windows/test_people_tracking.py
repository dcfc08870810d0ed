"""The tracker, on published sequences and on paths whose truth is known."""

import shutil

import motmetrics
import numpy as np
import pytest
from motmetrics.distances import boxiou
from support import kinds

import visionmill as vm
from visionmill._video.tracking import link


def idf1(truth, found):
    """By motmetrics, on MOT rows."""
    tally = motmetrics.MOTAccumulator(auto_id=True)
    for number in np.unique(truth[:, 0]):
        ours, theirs = (rows[rows[:, 0] == number] for rows in (truth, found))
        overlaps = boxiou(ours[:, None, 2:6], theirs[None, :, 2:6])
        tally.update(ours[:, 1], theirs[:, 1], np.where(overlaps >= 0.5, 1 - overlaps, np.nan))
    return motmetrics.metrics.create().compute(tally, metrics=["idf1"])["idf1"].item()


def tracks(paths, gate=50):
    """paths: for each frame number, the centres of 20 x 40 boxes, in pixels at 320."""
    boxes = (
        np.tile(np.reshape(each, (-1, 2)), 2) + np.array([-10, -20, 10, 20])
        for each in paths.values()
    )
    return [each.tolist() for each in link(zip(paths, (b / 320 for b in boxes), strict=True), gate)]


def test_idf1_on_the_true_boxes_of_tud_campus(shared, tmp_path):
    campus = shared / "video/TUD-Campus"
    truth = np.loadtxt(campus / "gt/gt.txt", delimiter=",")
    published = np.loadtxt(campus / "motmetrics/test.txt", delimiter=",")
    assert idf1(truth, published) == pytest.approx(0.558, abs=0.01)  # so that the judge can fail
    hidden = np.random.default_rng(0).permutation(truth)
    hidden[:, 1] = -1
    shutil.copytree(campus / "img1", tmp_path / "in/img1")
    np.savetxt(tmp_path / "in/gt.txt", hidden, "%d", ",")
    vm.windows(tmp_path / "in", tmp_path / "out", size=32)
    score = idf1(truth, np.loadtxt(tmp_path / "out/tracks/in.txt", delimiter=","))
    print(f"IDF1 {score:.3f}")
    assert score >= 0.9


def test_people_who_cross_keep_their_tracks():
    assert (
        tracks({n: [(20 + 20 * n, 100), (290 - 20 * n, 102)] for n in range(14)}) == [[1, 2]] * 14
    )


def test_the_assignment_is_optimal_and_not_greedy():
    assert tracks({0: [(100, 100), (140, 100)], 1: [(125, 100), (165, 100)]}) == [[1, 2], [1, 2]]


def test_a_track_is_carried_over_a_gap_but_not_for_ever():
    assert tracks({0: [(0, 9)], 1: [(30, 9)], 2: [], 6: [(180, 9)]}) == [[1], [1], [], [1]]
    assert tracks({0: [(9, 9)], 11: [(9, 9)], 23: [(9, 9)]}) == [[1], [1], [2]]


def test_a_far_person_does_not_take_over_a_near_one():
    near, far = np.array([[0.4, 0.2, 0.6, 0.8]]), np.array([[0.48, 0.45, 0.52, 0.55]])
    assert np.ravel(link([(0, near), (1, far), (2, near)], 50)).tolist() == [1, 2, 1]


def test_the_gate():
    assert [tracks({0: [(0, 0)], 1: [(x, 0)]})[1] for x in (49, 51)] == [[1], [2]]


@pytest.mark.slow
def test_detr_on_real_clips(shared, tmp_path):
    pytest.importorskip("transformers")
    options = {"detector": "facebook/detr-resnet-50", "input_size": 320, "max_frames": 36}
    campus = shared / "video/TUD-Campus"
    result = vm.windows(campus, tmp_path / "campus", **options)
    assert (result.windows, result.detected, kinds(result, "error")) == (1, 36, [])
    truth = np.loadtxt(campus / "gt/gt.txt", delimiter=",")
    found = np.loadtxt(tmp_path / "campus/tracks/TUD-Campus.txt", delimiter=",")
    truth = truth[truth[:, 0] <= 36]
    print(f"IDF1 {idf1(truth, found):.3f}")  # low: it also finds the unlabelled people indoors
    overlaps = (boxiou(row[2:6], found[found[:, 0] == row[0], 2:6]).max() for row in truth)
    assert np.mean([overlap >= 0.5 for overlap in overlaps]) > 0.75
    again = vm.windows(campus, tmp_path / "campus", **options, past=(0, -2, -4), future=5)
    assert (again.windows, again.detected) == (14, 0)
    video = vm.windows(
        shared / "video/clips/demo.mp4", tmp_path / "demo", **options, past=(0, -1, -2), future=1
    )
    assert video.windows == 3 and video.instances > 3 * video.frames
