"""An idle rerun over many sources, and `--help`, each beside the least that it could take."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import simplejpeg
from common import VISIONMILL, machine, parser, seconds_of

# What any idle rerun has to do: look at every source file, and list the output.
BARE_SCAN = """
import os, sys
for kind in ("images", "labels"):
    for entry in os.scandir(f"{sys.argv[1]}/{kind}/train"):
        entry.stat()
    os.listdir(f"{sys.argv[2]}/{kind}/train")
"""


def make_sources(folder: Path, count: int) -> None:
    picture = simplejpeg.encode_jpeg(np.full((16, 16, 3), 128, np.uint8))
    for kind in ("images", "labels"):
        (folder / kind / "train").mkdir(parents=True)
    for number in range(count):
        (folder / f"images/train/{number:012}.jpg").write_bytes(picture)
        (folder / f"labels/train/{number:012}.txt").write_text("0 0.5 0.5 0.4 0.4\n")


def median_seconds(rounds: int, *command: object) -> float:
    return statistics.median(seconds_of(*command) for _ in range(rounds))


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--sources", type=int, default=100_000)
    options.add_argument("--keep", type=Path, help="build the data here once, and leave it")
    given = options.parse_args()
    print(machine())
    ours, bare = (
        median_seconds(9, *VISIONMILL, "--help"),
        median_seconds(9, sys.executable, "-c", ""),
    )
    print(f"--help: {ours:.2f} s; Python alone: {bare:.2f} s")
    with tempfile.TemporaryDirectory() as name:
        source, out = ((given.keep or Path(name)) / part for part in ("source", "out"))
        if not source.exists():
            make_sources(source, given.sources)
        augment = [*VISIONMILL, "augment", source, out]
        seconds_of(*augment, "--workers", 1)  # on tiny pictures, threads only contend
        count = len(list(source.glob("images/train/*")))
        ours = median_seconds(5, *augment)
        bare = median_seconds(5, sys.executable, "-c", BARE_SCAN, source, out)
        (source / "labels/train" / f"{0:012}.txt").write_text(
            f"0 0.5 0.5 0.4 {time.time() % 1:.6f}"
        )
        print(f"A rerun with one label edited: {seconds_of(*augment):.1f} s")
        print(f"Idle rerun over {count:,} sources: {ours:.2f} s; a bare scan: {bare:.2f} s")


if __name__ == "__main__":
    main()
