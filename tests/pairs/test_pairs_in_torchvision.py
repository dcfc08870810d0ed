"""torchvision's readers as the oracle: of real files, and of what `augment` writes."""

import numpy as np
import pair_layouts as make
import pytest
from pair_layouts import match

import visionmill as vm
from visionmill import flow as vf

datasets = pytest.importorskip("torchvision.datasets")
MOVES = vm.Recipe([vm.ops.ScaledCrop(size=(80, 48)), vm.ops.HorizontalFlip()])


def augmented(build, tmp_path, folder, n=2, **options):
    result = vm.augment(
        build(tmp_path / "in"), tmp_path / folder, n=n, recipe=MOVES, workers=0, **options
    )
    assert not result.skipped


def assert_all_fit(data, count):
    assert len(data) == count
    for first, second, values, *valid in (data[at] for at in range(count)):
        values = values.transpose(1, 2, 0).squeeze()
        known = valid[0] if valid and valid[0] is not None else None
        if values.ndim == 2:
            known = values > 0
        assert match(first, second, values, known) > 0.97


def test_real_files_read_as_torchvision_reads_them(shared):
    flows, folder = datasets._optical_flow, shared / "flow"
    values, valid = vf.read_flow(file := folder / "kitti-flow/flow_gt.png")
    theirs, known = flows._read_16bits_png_with_flow_and_valid_mask(str(file))
    assert np.array_equal(valid, known) and np.array_equal(values[valid], theirs[:, valid].T)
    values, valid = vf.read_flow(file := folder / "middlebury-rubberwhale/flow10.flo")
    assert np.array_equal(values[valid], flows._read_flo(file)[:, valid].T)
    for file in folder.rglob("*.pfm"):
        assert np.array_equal(vf.read_pfm(file), datasets.utils._read_pfm(file, 1)[0])


@pytest.mark.parametrize("n", [2, 11])
def test_kitti_flow(tmp_path, n):
    augmented(make.kitti, tmp_path, "KittiFlow", n, format="kitti-flow")
    assert_all_fit(datasets.KittiFlow(tmp_path), 2 * (n + 1))
    assert len(datasets.KittiFlow(tmp_path, "test")) == 1


def test_kitti_2012_stereo(tmp_path):
    augmented(lambda root: make.kitti(root, 2012), tmp_path, "Kitti2012", 11, format="kitti-stereo")
    assert_all_fit(datasets.Kitti2012Stereo(tmp_path), 24)


def test_kitti_2015_stereo(tmp_path):
    augmented(make.kitti, tmp_path, "Kitti2015", format="kitti-stereo")
    training = tmp_path / "Kitti2015/training"
    # torchvision wants this folder, and returns nothing of it.
    (training / "disp_occ_1").symlink_to(training / "disp_occ_0")
    assert_all_fit(datasets.Kitti2015Stereo(tmp_path), 6)


def test_sintel(tmp_path):
    augmented(make.sintel, tmp_path, "Sintel")
    assert_all_fit(datasets.Sintel(tmp_path, pass_name="both"), 24)
    assert len(datasets.Sintel(tmp_path, "test")) == 2


def test_flying_chairs(tmp_path):
    augmented(make.chairs, tmp_path, "FlyingChairs", 11)
    assert_all_fit(datasets.FlyingChairs(tmp_path), 24)
    (held_out,) = datasets.FlyingChairs(tmp_path, "val")
    assert np.array_equal(held_out[0], make.frame(1))


def test_flying_things_flow(tmp_path):
    augmented(make.things, tmp_path, "FlyingThings3D")
    assert_all_fit(datasets.FlyingThings3D(tmp_path, pass_name="both", camera="both"), 48)


def test_flying_things_stereo(tmp_path):
    augmented(make.things, tmp_path, "SceneFlow/FlyingThings3D", format="flying-things-stereo")
    assert_all_fit(datasets.SceneFlowStereo(tmp_path, pass_name="both"), 28)


def test_middlebury_2014(tmp_path):
    augmented(make.middlebury_stereo, tmp_path, "Middlebury2014")
    assert_all_fit(datasets.Middlebury2014Stereo(tmp_path), 6)
