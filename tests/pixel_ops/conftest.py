import pytest

import visionmill as vm


@pytest.fixture(scope="session")
def photos(coco128):
    """Six real photos, as uint8 RGB arrays."""
    data = vm.open(coco128)
    return [data[at].image.copy() for at in range(0, len(data), 22)]
