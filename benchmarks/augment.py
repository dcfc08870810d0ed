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
    ours = [*VISIONMILL, "augment", source, out, "--workers", WORKERS]
    peer = [sys.executable, HERE / "peer_augment.py"]
    return {
        "visionmill": ours,
        "visionmill on threads": [*ours, "--executor", "threads"],
        "Albumentations": [*peer, "albumentations", source, out, WORKERS],
        "Albumentations with our malloc settings": [
            *peer,
            "albumentations+malloc",
            source,
            out,
            WORKERS,
        ],
        "Codec floor": [*peer, "floor", source, out, WORKERS],
    }


def compare(source: Path, out: Path, rounds: int) -> dict[str, str]:
    """A column of the table."""
    due = 8 * len(list(source.glob("images/train2017/*.jpg")))
    times: dict[str, list[float]] = {}
    for _ in range(rounds):
        for runner, command in commands(source, out).items():
            times.setdefault(runner, []).append(seconds_of(*command))
            if (written := len(list(out.rglob("*.jpg")))) != due:
                raise RuntimeError(f"{runner} wrote {written} pictures, not {due}")
            shutil.rmtree(out)
    column = {"Pictures written": f"{due:,}"}
    for runner, seconds in times.items():
        median = statistics.median(seconds)
        column[runner] = f"{due / median:.0f}/s ({median:.1f} s)"
    ours, on_threads, peer, stronger_peer, _ = times.values()
    for title, faster, slower in (
        ("**Ratio to Albumentations**", ours, peer),
        ("The same, on threads", on_threads, peer),
        ("Ratio to it with our malloc settings", ours, stronger_peer),
    ):
        ratios = sorted(b / a for a, b in zip(faster, slower, strict=True))
        column[title] = f"{statistics.median(ratios):.2f}x ({ratios[0]:.1f} to {ratios[-1]:.1f})"
    return column


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--rounds", type=int, default=3)
    options.add_argument("--no-memory", action="store_true")
    given = options.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        out, mosaics = scratch / "out", make_mosaics(given.coco128, scratch / "mosaics", 64)
        seconds_of(*VISIONMILL, "demo", scratch / "warm-up")
        sets = {
            "coco128": given.coco128,
            "coco128, four times": repeat(given.coco128, scratch / "four", 4),
            "1080p mosaics": mosaics,
        }
        columns = [compare(source, out, given.rounds) for source in sets.values()]
        print(f"| | {' | '.join(sets)} |\n|---|--:|--:|--:|")
        for row in columns[0]:
            print(f"| {row} | {' | '.join(column[row] for column in columns)} |", flush=True)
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
