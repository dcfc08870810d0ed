"""`visionmill augment` beside a tuned Albumentations script and the codec-only floor."""

import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
from common import HERE, VISIONMILL, machine, parser, peak_megabytes, seconds_of

WORKERS = 2
TILE = (480, 360)  # four by three of them make 1920 x 1080


def rows_of(coco128: Path, picture: Path) -> np.ndarray:
    label = coco128 / "labels/train2017" / f"{picture.stem}.txt"
    return np.array(label.read_text().split() if label.exists() else [], float).reshape(-1, 5)


def make_mosaics(coco128: Path, folder: Path, count: int) -> Path:
    pictures = sorted((coco128 / "images/train2017").glob("*.jpg"))
    tiles = [cv2.resize(cv2.imread(str(p)), TILE, interpolation=cv2.INTER_AREA) for p in pictures]
    for kind in ("images", "labels"):
        (folder / kind / "train2017").mkdir(parents=True)
    random = np.random.default_rng(0)
    for number in range(count):
        chosen = random.choice(len(pictures), (3, 4), replace=False)
        mosaic = np.vstack([np.hstack([tiles[index] for index in row]) for row in chosen])
        rows = [
            (rows_of(coco128, pictures[index]) + np.array([0, x, y, 0, 0])) / (1, 4, 3, 4, 3)
            for (y, x), index in np.ndenumerate(chosen)
        ]
        cv2.imwrite(str(folder / f"images/train2017/{number}.jpg"), mosaic)
        np.savetxt(folder / f"labels/train2017/{number}.txt", np.vstack(rows), "%d" + " %.6f" * 4)
    return folder


def repeat(coco128: Path, folder: Path, times: int) -> Path:
    for kind in ("images", "labels"):
        (folder / kind / "train2017").mkdir(parents=True)
        for file in (coco128 / kind / "train2017").iterdir():
            for copy in range(times):
                shutil.copyfile(file, folder / kind / "train2017" / f"{copy + 1}{file.name}")
    return folder


def commands(source: Path, out: Path) -> dict[str, list[object]]:
    peer = [sys.executable, HERE / "peer_augment.py"]
    return {
        "visionmill": [*VISIONMILL, "augment", source, out, "--workers", WORKERS],
        "threads": [
            *VISIONMILL,
            "augment",
            source,
            out,
            "--workers",
            WORKERS,
            "--executor=threads",
        ],
        "Albumentations": [*peer, "albumentations", source, out, WORKERS],
        "floor": [*peer, "floor", source, out, WORKERS],
    }


def compare(name: str, source: Path, out: Path, rounds: int) -> None:
    due = 8 * len(list(source.glob("images/train2017/*.jpg")))
    times: dict[str, list[float]] = {}
    for _ in range(rounds):
        for runner, command in commands(source, out).items():
            times.setdefault(runner, []).append(seconds_of(*command))
            if (written := len(list(out.rglob("*.jpg")))) != due:
                raise RuntimeError(f"{runner} wrote {written} pictures, not {due}")
            shutil.rmtree(out)
    median = {runner: statistics.median(seconds) for runner, seconds in times.items()}
    cells = [f"{due / seconds:.0f} ({seconds:.1f} s)" for seconds in median.values()]
    for runner in ("visionmill", "threads"):
        ratios = [b / a for a, b in zip(times[runner], times["Albumentations"], strict=True)]
        cells.append(f"{statistics.median(ratios):.2f}x ({min(ratios):.1f} to {max(ratios):.1f})")
    print(f"| {name} | {due:,} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--rounds", type=int, default=5)
    options.add_argument("--no-memory", action="store_true")
    given = options.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        out, mosaics = scratch / "out", make_mosaics(given.coco128, scratch / "mosaics", 64)
        seconds_of(*VISIONMILL, "demo", scratch / "warm-up")
        columns = "Data", "Pictures", "Ours", "On threads", "Peer", "Floor", "Ratio", "On threads"
        print(f"| {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) - 1)}")
        compare("coco128", given.coco128, out, given.rounds)
        compare(
            "coco128, four times", repeat(given.coco128, scratch / "four", 4), out, given.rounds
        )
        compare("1080p mosaics", mosaics, out, given.rounds)
        if given.no_memory:
            return
        more = make_mosaics(given.coco128, scratch / "more", 640)
        for runner, source in (
            ("Albumentations", mosaics),
            ("visionmill", mosaics),
            ("visionmill", more),
        ):
            peak = peak_megabytes(*commands(source, out)[runner])
            shutil.rmtree(out)
            count = len(list(source.rglob("*.jpg")))
            print(f"Peak memory, {runner}, {count} sources at 1080p: {peak:.0f} MB")


if __name__ == "__main__":
    main()
