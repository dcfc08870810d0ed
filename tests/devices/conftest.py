import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("it needs a CUDA device, and torch finds none")


@pytest.fixture(autouse=True)
def one_torch_thread():
    """On pictures this small, more would only spin."""
    torch = pytest.importorskip("torch")
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
