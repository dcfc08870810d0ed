"""The tools that need PyTorch. No test here has a GPU."""

import json
import os
import subprocess
import sys
from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
from support import dataset

import visionmill as vm
from visionmill import training

torch = pytest.importorskip("torch")

RANK = """
import json, sys, torch
from visionmill.training import *
rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", sys.argv[2], rank=rank, world_size=2)
own = torch.arange(6.0).reshape(2, 3).T * (rank + 1)
items = [("count", rank + 3), ("loss", 0.5 if rank else 0)]
model = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False))
wrapped = torch.nn.parallel.DistributedDataParallel(model)
wrapped(torch.tensor([[2.0 + 2 * rank]])).backward()
sums = sum_over_ranks(dict(items[::-1] if rank else items))
print(json.dumps([sums, sum_over_ranks(own).tolist(), own[2, 1].item(), peak_gpu_memory(),
                  gradient_norms(wrapped)], sort_keys=True))
torch.distributed.destroy_process_group()
"""


def test_two_gloo_ranks(tmp_path):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    environment["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    commands = [[sys.executable, "-c", RANK, rank, (tmp_path / "meet").as_uri()] for rank in "01"]
    ranks = [subprocess.Popen(c, stdout=subprocess.PIPE, env=environment) for c in commands]
    try:
        lines = [each.communicate(timeout=300)[0].splitlines()[-1].decode() for each in ranks]
    finally:
        for each in ranks:
            each.kill()
    total = [[0.0, 9.0], [3.0, 12.0], [6.0, 15.0]]
    for line, own in zip(lines, (5.0, 10.0), strict=True):
        assert line == json.dumps([{"count": 7, "loss": 0.5}, total, own, None, {"0": 3.0}])


def test_one_process_is_its_own_sum():
    assert training.sum_over_ranks({"a": 2, "b": np.float32(0.5)}) == {"a": 2, "b": 0.5}
    with pytest.raises(vm.UsageError, match="not str"):
        training.sum_over_ranks("3")


def test_gradient_norms_are_those_that_clipping_finds():
    layers = {name: torch.nn.Linear(3, 3) for name in ("layer1", "layer10", "unused")}
    model = torch.nn.Sequential(OrderedDict(layers))
    model[:2](torch.ones(2, 3)).square().sum().backward()
    truth = {
        name: float(torch.nn.utils.clip_grad_norm_(part.parameters(), 1e30))
        for name, part in {**layers, "": model}.items()
    }
    assert training.gradient_norms(model, prefixes=truth) == pytest.approx(truth)
    assert list(training.gradient_norms(model)) == list(layers)
    with pytest.raises(vm.UsageError, match="did you mean 'layer1'"):
        training.gradient_norms(model, prefixes=["layer"])


def test_half_precision_and_sparse_gradients():
    model = torch.nn.ModuleDict(
        {"a": torch.nn.Linear(4, 1).half(), "b": torch.nn.Embedding(3, 4, sparse=True)}
    )
    model["a"].weight.grad = torch.full((1, 4), 60000.0).half()
    model["b"](torch.tensor([1, 1])).sum().backward()
    assert training.gradient_norms(model) == pytest.approx({"a": 120000, "b": 4})


def test_a_nest_keeps_its_shape_on_another_device():
    @dataclass(frozen=True)
    class Target:
        boxes: object
        name: str

    Pair = namedtuple("Pair", "left right")
    flipped = np.broadcast_to(np.arange(3, dtype=">f4")[::-1], (5, 3))
    batch = {
        "step": torch.tensor(1),
        "x": Pair(flipped, [Target(torch.ones(2), "a"), None]),
        "keys": ("k",),
    }
    moved = training.to_device(batch, "meta")
    assert moved["x"].left.is_meta and moved["x"].right[0].boxes.is_meta
    assert moved["keys"] == ("k",) and not batch["x"].right[0].boxes.is_meta
    assert training.to_device(batch, "cpu")["x"].left[4].tolist() == [2, 1, 0]
    assert training.batch_size(batch) == training.batch_size(moved) == 5
    with pytest.raises(vm.UsageError, match="no tensor"):
        training.batch_size({"keys": ["a"]})


def test_a_loaders_batch(tmp_path):
    batch = next(iter(vm.Loader(vm.open(dataset(tmp_path)), batch_size=3, workers=0)))
    assert training.batch_size(batch) == 3
    assert training.to_device(batch, "cpu")["boxes"].tolist() == batch.boxes.tolist()


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_each_says_so():
    assert training.peak_gpu_memory() is None
    for tool in (training.gpu_is_shared, training.reserve_gpu_memory):
        with pytest.raises(vm.UsageError, match="needs a CUDA GPU, and PyTorch finds none"):
            tool()


def test_the_size_of_a_batch_that_is_a_list_of_pictures_or_has_several_views(tmp_path):
    batch = next(iter(vm.Loader(vm.open(dataset(tmp_path)), batch_size=2, workers=0)))
    assert training.batch_size(batch.to("torchvision")) == 2  # not its 3 bands
    view = vm.View(np.zeros((4, 4, 3), np.uint8), vm.Instances(boxes=[], classes=[]))
    pairs = vm.Loader([vm.Sample("k", {"a": view, "b": view})], batch_size=5, workers=0)
    assert training.batch_size(next(iter(pairs))) == 5
