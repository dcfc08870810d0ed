"""Two Ray Train workers fit a model that counts objects. Each has a loader of its own.

RAY_ADDRESS=auto python ray_train.py s3://pets/pack
"""

import sys

import torch
from ray.train import ScalingConfig
from ray.train.torch import TorchTrainer, get_device, prepare_model
from torch import nn

import visionmill as vm


def train(config: dict[str, str]) -> None:
    data, recipe = vm.open(config["source"], split="train"), vm.Recipe.named("detect", size=64)
    # Ray has joined the workers in a torch process group, from which the loader takes its rank.
    loader = vm.Loader(data, recipe, batch_size=2, workers=1, layout="NCHW", dtype="float32")

    layers = nn.Conv2d(3, 8, 5, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model = prepare_model(nn.Sequential(*layers, nn.Linear(8, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    seen = torch.zeros((), device=get_device())
    for batch in loader.torch(device=get_device()):
        errors = (model(batch["images"])[:, 0] - batch["present"].sum(1)) ** 2
        loss = (errors * batch["valid"]).mean()  # rows that only fill the batch do not count
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        seen += batch["valid"].sum()
    torch.distributed.all_reduce(seen)
    print(f"samples {seen:.0f}")


if __name__ == "__main__":
    scaling = ScalingConfig(num_workers=2)
    TorchTrainer(train, train_loop_config={"source": sys.argv[1]}, scaling_config=scaling).fit()
