"""Temporal windows: disk, build time and memory beside a plain script, and the feed's speed.

The long clip has no labels, so it gets two made-up tracks; detection is left out on both sides.
The whole time includes starting Python and its imports; the work's is of a call in this process,
once both sides have run. The plain script needs 3.5 GB of memory and of the temporary folder.
"""

import shutil
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path

import av
import cv2
import numpy as np
import windows_peer
from common import HERE, VISIONMILL, machine, parser, peak_megabytes, seconds_of

import visionmill as vm

PEER = [sys.executable, HERE / "windows_peer.py"]
FEED_SECONDS = 1.5


def repeated(video: Path, target: Path, frames: int, times: int) -> tuple[Path, Path]:
    """Its first frames so many times over, not encoded again, and labels for them."""
    with av.open(str(video)) as old, av.open(str(target), "w") as new:
        packets = [packet for packet in old.demux(video=0) if packet.size][:frames]
        stream = new.add_stream_from_template(old.streams.video[0])
        length = max(packet.pts + packet.duration for packet in packets) - packets[0].pts
        for turn in range(times):
            for packet in packets:
                copy = av.Packet(bytes(packet))
                copy.pts, copy.dts = packet.pts + turn * length, packet.dts + turn * length
                copy.stream, copy.time_base, copy.duration = (
                    stream,
                    packet.time_base,
                    packet.duration,
                )
                copy.is_keyframe = packet.is_keyframe
                new.mux(copy)
    numbers = range(1, len(packets) * times + 1)
    rows = (f"{n},{t},{n * t % 600},100,80,250,1,1,1\n" for n in numbers for t in (1, 2))
    (labels := target.with_suffix(".txt")).write_text("".join(rows))
    return target, labels


def as_pictures(video: Path, labels: Path, folder: Path) -> tuple[Path, Path]:
    (folder / "img1").mkdir(parents=True)
    capture, number = cv2.VideoCapture(str(video)), 0
    while (image := capture.read()[1]) is not None:
        cv2.imwrite(str(folder / f"img1/{(number := number + 1):06}.jpg"), image)
    return folder / "img1", shutil.copy(labels, folder / "gt.txt")


def megabytes(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e6


def work_seconds(function: Callable, *arguments: object) -> float:
    started = time.perf_counter()
    function(*map(str, arguments))
    return time.perf_counter() - started


def build(name: str, source: Path, labels: Path, scratch: Path, rounds: int) -> None:
    out, arrays, times = scratch / "out", scratch / "plain.npz", []
    ours, theirs = (source.parent if source.is_dir() else source, out), (source, labels, arrays)
    for _ in range(rounds):
        for timer, own, other in (
            (seconds_of, [*VISIONMILL, "windows"], PEER),
            (work_seconds, [vm.windows], [windows_peer.main]),
        ):
            shutil.rmtree(out, ignore_errors=True)
            times += timer(*own, *ours), timer(*other, *theirs)
            with zipfile.ZipFile(arrays) as plain, plain.open("target.npy") as target:
                np.lib.format.read_magic(target)
                count = np.lib.format.read_array_header_1_0(target)[0][0]
            assert len(vm.open(out)) == count
            size = arrays.stat().st_size / 1e6
            arrays.unlink()  # at once, so that no one waits for it to reach the disk
    best = np.reshape(times, (rounds, 2, 2)).min(axis=0)
    cells = [name, count, f"{megabytes(out):.1f} / {size:.0f}", f"{size / megabytes(out):.0f}x"]
    cells += [f"{own:.2f} / {other:.2f} | {other / own:.1f}x" for own, other in best]
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def feed(folder: Path, cache: str | None, recipe: "vm.Recipe | None") -> float:
    """Windows a second, after one epoch to warm up."""
    loader = vm.Loader(vm.open(folder), recipe, batch_size=8, shuffle=True, cache=cache)
    for _ in loader:
        pass
    started, count = time.perf_counter(), 0
    while time.perf_counter() - started < FEED_SECONDS:
        for batch in loader:
            assert batch.rgb.shape[:2] == batch.mask.shape[:2] and batch.target.ndim == 4
            count += int(batch.valid.sum())
    return count / (time.perf_counter() - started)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--video", type=Path, default=HERE.parents[1] / "shared/data/video")
    options.add_argument("--frames", type=int, default=1394, help="of the long clip")
    options.add_argument("--rounds", type=int, default=1, help="on it; TUD-Campus gets 4 more")
    given = options.parse_args()
    campus, clip = given.video / "TUD-Campus", given.video / "clips/one-by-one-person-detection.mp4"
    print(machine())
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        video, labels = repeated(clip, scratch / "once.mp4", given.frames, 1)
        print(
            "\n| Clip | Windows | MB, ours / plain | Less | Whole, s | Faster | Work, s | Faster |"
        )
        print("|---" * 8 + "|")
        build("TUD-Campus", campus / "img1", campus / "gt/gt.txt", scratch, given.rounds + 4)
        pictures = as_pictures(video, labels, scratch / "pictures")
        build("The long clip as JPEG frames", *pictures, scratch, given.rounds)
        build("The long clip as H.264", video, labels, scratch, given.rounds)

        longer, _ = repeated(clip, scratch / "ten.mp4", given.frames, 10)
        once = peak_megabytes(*VISIONMILL, "windows", video, scratch / "encoded")
        ten = peak_megabytes(*VISIONMILL, "windows", longer, scratch / "ten")
        plain = peak_megabytes(*PEER, video, labels, scratch / "plain.npz")
        (scratch / "plain.npz").unlink()
        shutil.rmtree(scratch / "ten")
        print(f"\nPeak MB: {once:.0f}, and {ten:.0f} at ten times the length; plain {plain:.0f}")

        vm.windows(video, scratch / "raw", decoded=True)
        recipe = vm.Recipe([vm.ops.HorizontalFlip(), vm.ops.Affine(scale=(0.8, 1.2))])
        print("\n| Windows a second, float32 | As stored | Flip and zoom |\n|---|---|---|")
        for title, folder, cache in (
            ("Encoded, no cache", "encoded", None),
            ("Encoded, cached", "encoded", "auto"),
            ("Raw", "raw", None),
        ):
            rates = (f"{feed(scratch / folder, cache, each):.0f}" for each in (None, recipe))
            print(f"| {title} | {' | '.join(rates)} |", flush=True)


if __name__ == "__main__":
    main()
