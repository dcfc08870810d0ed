"""The `detect` feed on a device, beside torchvision v2, and DALI where it can be imported.

Every contender goes from JPEG files to batches of uint8 pictures on the device, and moves the
boxes. They take turns, round by round, in one process. A turn first drains what was made ahead, and
ends once the device is idle. It needs no network, and about two minutes.
"""

import argparse
import contextlib
import itertools
import os
import random
import statistics
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import cv2
import numpy as np
import torch
from common import DATA, machine
from torchvision import tv_tensors
from torchvision.io import decode_jpeg, read_file
from torchvision.transforms import v2

import visionmill as vm

DRAINED = 4  # batches: more than any contender holds ready
TARGETS = {"DALI": 1.2, "torchvision v2": 3.0}


def ours(data, options, **choices):
    recipe, subset = vm.Recipe.named("detect", size=options.size), range(options.pictures)
    loader = vm.Loader(
        data, recipe, options.batch, workers=options.workers, subset=subset, last="drop", **choices
    )
    for _ in loader:  # fills the cache, if there is one
        pass
    tables = loader.torch(device=options.device)
    return (table["images"] for _ in itertools.count() for table in tables)


def draws(files, count):
    while True:
        yield random.sample(files, count)


def torchvision_v2(files, options):
    """Its own fastest way: a batch decoded at once, a batch ahead, and a turn by nearest."""
    pipeline = v2.Compose(
        [
            v2.ScaleJitter((options.size, options.size), (0.5, 1.5)),
            v2.RandomCrop(options.size, pad_if_needed=True, fill=114),
            v2.RandomAffine(10, (0.1, 0.1), fill=114),
            v2.RandomHorizontalFlip(),
            v2.ColorJitter(brightness=0.4, saturation=0.7, hue=0.015),
            v2.SanitizeBoundingBoxes(2, labels_getter=None),
        ]
    )

    def decoded(chosen):
        return chosen, decode_jpeg([read_file(f) for f, _, _ in chosen], "RGB", options.device)

    with ThreadPoolExecutor(1) as ahead:
        drawn = draws(files, options.batch)
        coming = ahead.submit(decoded, next(drawn))
        while True:
            (chosen, images), coming = coming.result(), ahead.submit(decoded, next(drawn))
            made = []
            for (_, size, corners), image in zip(chosen, images, strict=True):
                # Boxes stay on the host, where sanitising them needs no wait for the device.
                boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=size[::-1])
                made.append(pipeline(tv_tensors.Image(image), boxes)[0])
            yield torch.stack(made)


def dali(files, options):
    """Its own fastest way: one warp from matrices that NumPy draws, and its linear `hsv`."""
    from nvidia.dali import fn, pipeline_def

    side, is_cuda = options.size, options.device.startswith("cuda")

    def inputs():
        for chosen in draws(files, options.batch):
            contents, matrices = [], []
            for file, size, corners in chosen:
                scale = side / max(size) * random.uniform(0.5, 1.5)
                matrix = cv2.getRotationMatrix2D((0, 0), random.uniform(-10, 10), scale)
                matrix[:, 0] *= random.choice((1, -1))
                middle = [side * random.uniform(0.4, 0.6) for _ in "xy"]
                matrix[:, 2] = middle - matrix[:, :2] @ size / 2
                moved = corners[:, [[0, 1], [2, 1], [2, 3], [0, 3]]] @ matrix[:, :2].T
                (np.hstack([moved.min(1), moved.max(1)]) + np.tile(matrix[:, 2], 2)).clip(0, side)
                contents.append(np.fromfile(file, np.uint8))
                matrices.append(matrix.astype(np.float32))
            yield contents, matrices

    @pipeline_def(batch_size=options.batch, num_threads=options.workers)
    def graph():
        contents, matrices = fn.external_source(source=inputs(), num_outputs=2)
        images = fn.decoders.image(contents, device="mixed" if is_cuda else "cpu")
        images = fn.warp_affine(
            images, matrix=matrices, size=[side, side], fill_value=114, inverse_map=False
        )
        ranges = {"hue": (-5.4, 5.4), "saturation": (0.3, 1.7), "value": (0.6, 1.4)}
        return fn.hsv(images, **{name: fn.random.uniform(range=r) for name, r in ranges.items()})

    pipeline = graph(device_id=(torch.device(options.device).index or 0) if is_cuda else None)
    pipeline.build()
    while True:
        yield pipeline.run()[0]


def rate(batches, options):
    def settle():
        if options.device.startswith("cuda"):
            torch.cuda.synchronize(options.device)

    for _ in range(DRAINED):
        next(batches)
    settle()
    started, count = time.perf_counter(), 0
    while time.perf_counter() < started + options.seconds:
        count += len(next(batches))
    settle()
    return count / (time.perf_counter() - started)


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--coco128", type=Path, default=DATA / "detection/coco128")
    flags.add_argument("--device", default="cuda")
    for name, default in {"size": 640, "batch": 32, "pictures": 128, "rounds": 5}.items():
        flags.add_argument(f"--{name}", type=int, default=default)
    flags.add_argument("--workers", type=int, default=min(8, os.cpu_count()))
    flags.add_argument("--seconds", type=float, default=3, help="of each turn")
    options = flags.parse_args()
    if options.device.startswith("cuda") and not torch.cuda.is_available():
        flags.error("torch finds no CUDA device; --device cpu only checks that this script runs")
    warnings.filterwarnings("ignore", "The image decoding", DeprecationWarning)
    cv2.setNumThreads(0)

    data = vm.open(options.coco128, task="detect")
    samples = [data[at] for at in range(options.pictures)]
    files = [(str(options.coco128 / s.key), s.size, s.instances.boxes.copy()) for s in samples]
    on_device = {"backend": "torch", "device": options.device}
    contenders = {
        "torch backend": ours(data, options, cache=None, **on_device),
        "torch backend, decoded cache": ours(data, options, cache="memory", **on_device),
        "CPU backend, then sent": ours(data, options, cache=None),
        "torchvision v2": torchvision_v2(files, options),
        "DALI": dali(files, options),
    }
    try:
        next(contenders["DALI"])
    except Exception as error:  # a run on a borrowed GPU must not be lost to a peer
        print(f"DALI is left out: {error!r}")
        del contenders["DALI"]
    rates = {name: [] for name in contenders}
    for _ in range(options.rounds):
        for name, batches in contenders.items():
            rates[name].append(rate(batches, options))

    is_cuda = options.device.startswith("cuda")
    with contextlib.suppress(metadata.PackageNotFoundError):  # a peer of other benchmarks
        print(machine())
    print(torch.cuda.get_device_name(options.device) if is_cuda else "No GPU", end="; ")
    print(", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "torchvision")))
    print("\n| Feed | Pictures a second | The torch backend against it | Target |")
    print("|---|---|---|---|")
    for name, own in rates.items():
        ratios = [a / b for a, b in zip(rates["torch backend"], own, strict=True)]
        ratio = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        target = f"{TARGETS[name]}x" if is_cuda and name in TARGETS else ""
        print(f"| {name} | {statistics.median(own):,.0f} | {ratio} | {target} |")


if __name__ == "__main__":
    main()
