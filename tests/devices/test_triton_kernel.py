"""The fused kernel, as far as it can be tested without a GPU; and on one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from device_support import NAMED, assert_alike, batches, photos

import visionmill as vm

triton = pytest.importorskip("triton")


@pytest.mark.parametrize("extent", ["some", pytest.param("all", marks=pytest.mark.slow)])
def test_it_agrees_with_torch_ops_and_the_cpu_under_the_interpreter(extent):
    command = [sys.executable, Path(__file__).with_name("kernel_script.py"), extent]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=550)
    assert done.returncode == 0, done.stdout + done.stderr
    assert set(done.stdout.splitlines()) >= set(vm.recipes().names)


OTHER_TYPES = [("u8", "fp16"), ("u16", "u16"), ("fp32", "fp32"), ("fp32", "i64")]


@pytest.mark.parametrize(
    ("source", "out"),
    [("u8", "u8"), *(pytest.param(*each, marks=pytest.mark.slow) for each in OTHER_TYPES)],
)
def test_it_compiles_for_sm_90(source, out, tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget

    from visionmill._devices import kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    types = ["*i64", "*i64", "*fp32", "*i64", f"*{source}", "*fp32", f"*{out}", *["i32"] * 3]
    signature = dict(zip(kernel.render.arg_names, [*types, "constexpr"], strict=True))
    built = triton.compile(
        triton.compiler.ASTSource(kernel.render, signature, {"BLOCK": kernel.BLOCK}),
        target=GPUTarget("cuda", 90, 32),
        options={"num_warps": kernel.WARPS},
    )
    assert ".target sm_90" in built.asm["ptx"]
    assert built.asm["cubin"].startswith(b"\x7fELF")


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMED)
def test_it_agrees_with_torch_ops_on_a_gpu(name):
    recipe = vm.Recipe.named(name, size=200)
    with vm.Loader(photos(), recipe, 5, workers=0, backend="torch", device="cuda") as loader:
        assert loader._device._kernel is not None
        loader._device._kernel = None
        assert_alike(batches(photos(), recipe, "cuda"), list(loader), mean=0.05, most=2)
