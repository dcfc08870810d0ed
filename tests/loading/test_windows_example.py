"""The JAX example learns from the windows of a real clip."""

import numpy as np
import pytest
from test_loader_examples import losses_in, output_of

import visionmill as vm


@pytest.mark.slow
def test_the_jax_models_loss_falls_below_that_of_any_constant(shared, tmp_path):
    vm.windows(shared / "video/TUD-Campus", tmp_path / "windows", stride=1, size=160, sigma=8)
    losses = losses_in(
        output_of("jax_windows.py", "jax", tmp_path / "windows", JAX_PLATFORMS="cpu")
    )
    mean = np.mean([batch.target for batch in vm.Loader(vm.open(tmp_path / "windows"), None, 4)])
    constant = -mean * np.log(mean) - (1 - mean) * np.log(1 - mean)
    assert np.mean(losses[-9:]) < 0.8 * min(constant, np.mean(losses[:9]))
