"""What Ray costs: against threads on a job of a minute, and on the driver for each sample.

    python benchmarks/cluster.py overhead
    python benchmarks/cluster.py driver --keep FOLDER

Each run starts a local Ray, in a network namespace of its own where one can be made.
"""

import io
import itertools
import json
import os
import resource
import shutil
import sys
import tempfile
import time
from pathlib import Path

import psutil
from common import HERE, VISIONMILL, machine, parser, seconds_of
from PIL import Image

sys.path.append(str(HERE.parent / "tests/cluster"))
from sealed import can_seal, is_sealed, run_sealed

PER_FOLDER = 10_000


def copies_of_coco128(coco128: Path, root: Path, count: int) -> Path:
    pictures = sorted(coco128.glob("images/*/*.jpg"))
    for kind in ("images", "labels"):
        (root / kind / "train").mkdir(parents=True)
    for number in range(count):
        picture = pictures[number % len(pictures)]
        label = coco128 / "labels" / picture.parent.name / f"{picture.stem}.txt"
        (root / f"images/train/p{number}.jpg").symlink_to(picture.resolve())
        rows = label.read_bytes() if label.exists() else b""
        (root / f"labels/train/p{number}.txt").write_bytes(rows)
    return root


def overhead(options, scratch: Path) -> None:
    def seconds(source: Path, executor: str) -> float:
        flags = "--executor", executor, "--workers", options.workers
        taken = seconds_of(*VISIONMILL, "augment", source, scratch / "out", *flags)
        shutil.rmtree(scratch / "out")
        return taken

    few, more = (
        seconds(copies_of_coco128(options.coco128, scratch / f"trial{count}", count), "threads")
        for count in (16, 272)
    )
    count = max(16, round(options.seconds * 256 / (more - few)))
    source = copies_of_coco128(options.coco128, scratch / "in", count)
    print(f"augment -n 7 of {count:,} coco128 pictures, start-up included\n")
    print("| Round | Threads, s | Ray, s | Overhead |\n|---|---|---|---|")
    for number in range(1, options.rounds + 1):
        threads, ray = seconds(source, "threads"), seconds(source, "ray")
        print(f"| {number} | {threads:.1f} | {ray:.1f} | {ray / threads - 1:+.0%} |", flush=True)


def tiny_samples(root: Path, count: int) -> Path:
    """Each is a 16 x 16 JPEG and a label file. A folder's files are hard links to its first."""
    if not (root / "data.yaml").exists():
        shutil.rmtree(root, ignore_errors=True)
        Image.linear_gradient("L").resize((16, 16)).convert("RGB").save(
            jpeg := io.BytesIO(), "JPEG"
        )
        kinds = ("images", "jpg", jpeg.getvalue()), ("labels", "txt", b"0 0.5 0.5 0.5 0.5\n")
        for start in range(0, count, PER_FOLDER):
            for kind, extension, content in kinds:
                (folder := root / kind / f"train/part{start // PER_FOLDER}").mkdir(parents=True)
                (first := folder / f"p{start:08}x.{extension}").write_bytes(content)
                for number in range(start + 1, min(start + PER_FOLDER, count)):
                    os.link(first, f"{folder}/p{number:08}x.{extension}")
        (root / "data.yaml").write_text("train: images/train\nnames: [thing]\n")
    return root


def be_the_driver(source: str, out: str, variants: int, workers: int, figures: str) -> None:
    """What grows with the samples: a job of a few comes first, to import all and start Ray."""
    import visionmill as vm
    from visionmill._cli import process

    def on_progress(done: int, total: int) -> None:
        if done in (1, total):
            marks.append(time.process_time())

    def of_ray_and_peak() -> tuple[float, int]:
        family = psutil.Process().children(recursive=True)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        return sum(sum(each.cpu_times()[:2]) for each in family), peak

    process.prepare()
    with tempfile.TemporaryDirectory() as folder:
        few = tiny_samples(Path(folder, "in"), 50)
        vm.augment(few, Path(folder, "out"), executor="ray", workers=workers)
    marks, before = [time.process_time()], of_ray_and_peak()
    done = vm.augment(
        source, out, n=variants, executor="ray", workers=workers, on_progress=on_progress
    )
    assert done.processed and not done.skipped
    own = [end - start for start, end in itertools.pairwise([*marks, time.process_time()])]
    grown = [now - was for now, was in zip(of_ray_and_peak(), before, strict=True)]
    Path(figures).write_text(json.dumps(own + grown))


def in_memory(samples: int) -> str | None:
    """Where two million small files are written and deleted quickly, if there is room."""
    if not os.path.isdir("/dev/shm"):
        return None
    room = min(shutil.disk_usage("/dev/shm").free, psutil.virtual_memory().available)
    has_room = room > samples * 14_000 and os.statvfs("/dev/shm").f_favail > samples * 2.1
    return "/dev/shm" if has_room else None


def driver(options, scratch: Path) -> None:
    print("Driver's CPU time and peak memory for each sample, beyond start-up\n")
    times = " | ".join(f"{name}, µs" for name in ("Before", "During", "After", "Ray and workers"))
    print(f"| Samples | Variants | {times} | Memory, kB | Wall, s |\n{'|---' * 8}|", flush=True)
    # Variants cost the driver little and the workers much, so only a small run has them.
    runs = [(min(options.samples) // 10, 7), *((count, 0) for count in options.samples)]
    for count, variants in runs:
        source = tiny_samples((options.keep or scratch) / f"tiny{count}", count)
        with tempfile.TemporaryDirectory(dir=in_memory(count * (variants + 1))) as out:
            call = source, out, variants, options.workers, scratch / "figures"
            wall = seconds_of(sys.executable, __file__, "be-the-driver", *call)
            *seconds, peak = json.loads((scratch / "figures").read_text())
            cells = " | ".join(f"{each * 1e6 / count:.0f}" for each in seconds)
            row = f"| {count:,} | {variants} | {cells} | {peak / count / 1e3:.2f} | {wall:.0f} |"
            print(row, flush=True)


def main() -> None:
    if sys.argv[1:2] == ["be-the-driver"]:
        source, out, variants, workers, figures = sys.argv[2:]
        return be_the_driver(source, out, int(variants), int(workers), figures)
    arguments = parser(__doc__)
    arguments.add_argument("part", choices=("overhead", "driver"))
    arguments.add_argument("--workers", type=int, default=2)
    arguments.add_argument("--seconds", type=float, default=60, help="of the job with threads")
    arguments.add_argument("--rounds", type=int, default=1)
    arguments.add_argument("--samples", type=int, nargs="+", default=[100_000, 1_000_000])
    arguments.add_argument("--keep", type=Path, help="a folder that keeps the tiny samples")
    options = arguments.parse_args()
    if not is_sealed() and can_seal():
        sys.exit(run_sealed(__file__, *sys.argv[1:]).returncode)
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        return {"overhead": overhead, "driver": driver}[options.part](options, Path(scratch))


if __name__ == "__main__":
    main()
