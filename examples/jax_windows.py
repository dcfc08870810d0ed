"""A small JAX model learns where people will be, from past frames and their masks.

visionmill windows CLIPS WINDOWS
python jax_windows.py WINDOWS [STEPS]
"""

import itertools
import sys

import jax
import jax.numpy as jnp

import visionmill as vm
from visionmill import ops

STEPS = int(sys.argv[2]) if len(sys.argv) > 2 else 150
COARSE = 8  # the model works on cells of this many pixels

data = vm.open(sys.argv[1], split="train")
loader = vm.Loader(data, vm.Recipe([ops.HorizontalFlip()]), batch_size=4, stride=COARSE)


def predict(layers, rgb, mask):
    """Logits, B x H x W x 1. The frames are stacked as bands."""
    frames = jnp.concatenate([rgb - 0.5, mask], axis=4)
    count, past, height, width, bands = frames.shape
    cells = frames.reshape(count, past, height // COARSE, COARSE, width // COARSE, COARSE, bands)
    x = jnp.concatenate(list(cells.mean(axis=(3, 5)).swapaxes(0, 1)), axis=3)
    for depth, (kernel, bias) in enumerate(layers):
        x = bias + jax.lax.conv_general_dilated(
            jax.nn.relu(x) if depth else x, kernel, (1, 1), "SAME",
            rhs_dilation=(2**depth, 2**depth), dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )  # fmt: skip
    return jax.image.resize(x, (count, height, width, 1), "linear")


def loss_of(layers, batch):
    logits = predict(layers, batch["rgb"], batch["mask"])
    entropy = (jax.nn.softplus(logits) - batch["target"] * logits).mean(axis=(1, 2, 3))
    return (entropy * batch["valid"]).sum() / batch["valid"].sum()


@jax.jit
def step(layers, speeds, batch):
    loss, slopes = jax.value_and_grad(loss_of)(layers, batch)
    speeds = jax.tree.map(lambda speed, slope: 0.9 * speed + slope, speeds, slopes)
    return jax.tree.map(lambda weight, speed: weight - 0.1 * speed, layers, speeds), speeds, loss


widths = [4 * (len(data[0].views) - 1), 16, 16, 1]
layers = [
    (jax.random.normal(jax.random.key(n), (3, 3, ins, outs)) / (9 * ins) ** 0.5, jnp.zeros(outs))
    for n, (ins, outs) in enumerate(itertools.pairwise(widths))
]
layers[-1] = layers[-1][0], jnp.full(1, -3.0)  # most of a heat map is near 0
speeds = jax.tree.map(jnp.zeros_like, layers)

epochs = itertools.chain.from_iterable(itertools.repeat(loader.jax()))
for batch in itertools.islice(epochs, STEPS):
    layers, speeds, loss = step(layers, speeds, batch)
    print(f"loss {loss:.4f}")
