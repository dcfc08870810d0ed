"""What the default detector learns from BCCD, scored through export, predict and evaluate.

`bccd` trains with the defaults. `augmentation` trains on 40 pictures, with `detect` and with
`none`, for the same steps and seeds, and scores each run's last checkpoint.
"""

import argparse
import json
import random
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from common import HERE, VISIONMILL, machine

FEW_PICTURES, FEW_STEPS, FEW_SIZE = 40, 300, 192


def call(*words: object) -> dict:
    command = [*VISIONMILL, *map(str, words), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout)


def scored(data: Path, work: Path, options: argparse.Namespace, *flags: object) -> dict:
    """A finished run is not made again, and a broken one goes on."""
    note = work / f"{options.split}.json"
    if note.exists() and (earlier := json.loads(note.read_text()))["flags"] == str(flags):
        return earlier
    started = time.perf_counter()
    trained = call("train", data, work / "run", *flags)
    seconds = time.perf_counter() - started
    call("export", work / "run", work / "model.onnx")
    found, split = work / f"found-{options.split}", ("--split", options.split)
    call("predict", work / "model.onnx", options.bccd, found, *split, "--score", 0.01)
    scores = call("evaluate", options.bccd, found, *split)
    result = {"flags": str(flags), "seconds": seconds, "trained": trained, "scores": scores}
    note.write_text(json.dumps(result))
    return result


def described(result: dict) -> str:
    trained, scores = result["trained"], result["scores"]
    classes = ", ".join(f"{each['name']} {each['ap50']:.3f}" for each in scores["per_class"])
    return (
        f"mAP50 {scores['map50']:.3f} ({classes}), mAP {scores['map']:.3f}; step "
        f"{trained['best_step']}, with mAP50 {trained['metrics']['map50']:.3f} on "
        f"{trained['validated_on']}; steps {trained['resumed_from']} to {trained['steps']} took "
        f"{result['seconds']:.0f} s, {trained['waiting']:.0%} of it waiting for data"
    )


def bccd(work: Path, options: argparse.Namespace) -> None:
    flags = ("--steps", options.steps) if options.steps else ()
    print(f"BCCD, {options.split}: {described(scored(options.bccd, work, options, *flags))}")


def augmentation(work: Path, options: argparse.Namespace) -> None:
    few = few_pictures(options.bccd, work / "pictures")
    scores: dict[str, list[dict]] = {"detect": [], "none": []}
    for seed in range(options.seeds):
        for recipe, own in scores.items():
            flags = "--steps", options.steps or FEW_STEPS, "--size", FEW_SIZE, "--seed", seed
            result = scored(few, work / f"{recipe}-{seed}", options, *flags, "--recipe", recipe)
            own.append(result["scores"])
            print(f"{recipe}, seed {seed}, {options.split}: {described(result)}", flush=True)
    for recipe, own in scores.items():
        for name in ("map50", "map"):
            values = [each[name] for each in own]
            spread = f"from {min(values):.3f} to {max(values):.3f}"
            print(f"{recipe}: mean {name} {statistics.mean(values):.3f}, {spread}")


def few_pictures(source: Path, folder: Path) -> Path:
    names = sorted((source / "ImageSets/Main/train.txt").read_text().split())
    for name in random.Random(0).sample(names, FEW_PICTURES):
        for file in (f"JPEGImages/{name}.jpg", f"Annotations/{name}.xml"):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / file, folder / file)
    return folder


def main() -> None:
    parts = {"bccd": bccd, "augmentation": augmentation}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--bccd", type=Path, default=HERE.parents[1] / "shared/data/detection/bccd")
    parser.add_argument("--keep", type=Path, help="work here, and go on from what it holds")
    parser.add_argument("--split", default="test", help="to score on; tune on val")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    print(machine(), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        parts[options.part]((options.keep or Path(scratch)) / options.part, options)


if __name__ == "__main__":
    main()
