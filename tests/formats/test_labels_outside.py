"""A folder of pictures whose labels lie outside it must not pass for unlabelled."""

import pytest
from support import ROW, picture, write

import visionmill as vm


@pytest.mark.parametrize("folder", ["", "/train", "/site", "/train/site"])
def test_yolo_labels_are_noticed_at_any_depth(tmp_path, folder):
    write(tmp_path, {f"images{folder}/a.jpg": picture(), f"labels{folder}/a.txt": ROW})
    with pytest.raises(vm.InputError, match="give the folder that holds both") as caught:
        vm.open(f"{tmp_path}/images{folder}")
    assert caught.value.cause.endswith(f"'{tmp_path}'")
    assert len(vm.open(f"{tmp_path}/images{folder}", format="pictures")) == 1


def test_pictures_that_no_folder_of_labels_mirrors_are_unlabelled(tmp_path):
    write(tmp_path, {"images/site/a.jpg": picture(), "labels/other/a.txt": ROW})
    assert vm.open(tmp_path / "images/site").format == "pictures"
