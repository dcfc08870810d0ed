"""A real YOLO trainer's own loader takes what `augment` writes, from another working directory."""

import pytest
from support import rows

import visionmill as vm

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("folder", "task", "train", "val"),
    [
        ("detection/coco128", "detect", 1024, 128),
        ("formats/roboflow/empire-state", "detect", 63 * 8, 6),
        ("detection/coco8-seg", "segment", 32, 4),
        ("detection/coco8-pose", "pose", 32, 4),
        ("detection/dota8", "obb", 32, 4),
    ],
)
def test_ultralytics_finds_every_picture_and_object(
    shared, folder, task, train, val, tmp_path, monkeypatch
):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path / "elsewhere"))
    monkeypatch.setenv("YOLO_AUTOINSTALL", "false")
    pytest.importorskip("ultralytics")
    from ultralytics.data import YOLODataset, utils

    monkeypatch.setattr(utils, "check_font", lambda font: None)  # it would download one
    vm.augment(shared / folder, tmp_path / "out")
    config = utils.check_det_dataset(str(tmp_path / "out/data.yaml"), autodownload=False)
    for split, count in (("train", train), ("val", val)):
        labels = YOLODataset(img_path=config[split], data=config, task=task, augment=False).labels
        assert len(labels) == count
        for label, file in zip(
            labels, utils.img2label_paths([x["im_file"] for x in labels]), strict=True
        ):
            assert len(label["cls"]) == len({tuple(row) for row in rows(file)})
