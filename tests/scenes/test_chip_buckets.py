"""Scenes, labels and chips in a bucket of a moto server on loopback."""

import pytest
from scene_support import OBJECTS, labelled_scene, painted, write_scene
from support import contents, run_json

import visionmill as vm

VRT = """<VRTDataset rasterXSize="260" rasterYSize="190"><SRS>EPSG:32616</SRS>
<GeoTransform>500000, 0.5, 0, 4000000, 0, -0.5</GeoTransform>
<VRTRasterBand dataType="Byte" band="1"><SimpleSource><SourceBand>1</SourceBand>
<SourceFilename relativeToVRT="1">{}</SourceFilename></SimpleSource></VRTRasterBand></VRTDataset>"""


@pytest.fixture
def remote(bucket, tmp_path):
    scene = labelled_scene(tmp_path / "in")
    write_scene(scene, painted((260, 190), OBJECTS), driver="COG", blocksize=128)
    (tmp_path / "in/mosaic.vrt").write_text(VRT.format("scene.tif"))
    for path in (tmp_path / "in").iterdir():
        bucket.put_object(Key=f"in/{path.name}", Body=path.read_bytes())
    return f"s3://{bucket.name}"


def test_a_training_package_from_a_bucket_to_a_bucket(remote, bucket, tmp_path):
    options = {"size": 60, "to": "tfrecord", "val_share": 0.3, "debug_chips": True, "workers": 2}
    vm.chip(tmp_path / "in/scene.tif", tmp_path / "local", **options)
    status, result = run_json(
        "chip", f"{remote}/in/scene.tif", f"{remote}/out", "--size", 60, "--to", "tfrecord",
        "--val-share", 0.3, "--debug-chips", "--workers", 2,
    )  # fmt: skip
    names = contents(tmp_path / "local")
    assert (status, len(names)) == (0, 5) and result["instances"] >= 4
    for name in names:
        stored = bucket.Object(f"out/{name}").get()["Body"].read()
        assert stored == (tmp_path / "local" / name).read_bytes()


def test_a_vrt_in_a_bucket_stays_in_its_folder(remote, bucket, tmp_path):
    for root, out in ((tmp_path, "local"), (remote, "remote")):
        labels = f"{root}/in/scene.geojson"
        vm.chip(f"{root}/in/mosaic.vrt", tmp_path / out, labels=labels, size=40, workers=2)
    assert contents(tmp_path / "local") == contents(tmp_path / "remote")
    bucket.put_object(Key="in/mosaic.vrt", Body=VRT.format(tmp_path / "in/scene.tif").encode())
    with pytest.raises(vm.InputError, match="is not fetched"):
        vm.chip(f"{remote}/in/mosaic.vrt", tmp_path / "other")
