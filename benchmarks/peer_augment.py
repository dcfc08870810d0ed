"""The best script we could write for the same job, and the codec-only floor.

    python peer_augment.py albumentations|tuned|floor SRC OUT WORKERS

Tuned: crop and rotation are one Affine, noise is grey, JPEG goes through simplejpeg, workers are
forked after the imports, and OpenCV's own threads are off. In `tuned`, glibc also keeps freed
memory, as it does in our command, and Albumentations is kept from importing torch. It checks
nothing and keeps no ledger.
"""

import ctypes
import multiprocessing
import sys
from pathlib import Path

import numpy as np
import simplejpeg

MODE, SOURCE, OUT, WORKERS = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4])
VARIANTS = 7

if sys.platform == "linux" and MODE != "albumentations":
    ctypes.CDLL(None).mallopt(-3, 32 << 20)
    ctypes.CDLL(None).mallopt(-1, 64 << 20)

if MODE == "tuned":
    sys.modules["torch"] = None

if MODE != "floor":
    import albumentations as A
    import cv2

    cv2.setNumThreads(0)
    PIPELINE = A.Compose(
        [
            A.HorizontalFlip(p=0.5),
            A.Affine(
                scale=(1.0, 0.8**-0.5),
                keep_ratio=True,
                translate_percent=(-0.03, 0.03),
                rotate=(-25, 25),
                p=1,
            ),
            A.RandomBrightnessContrast(0.05, 0.05, p=1),
            A.HueSaturationValue(4, 20, 20, p=1),  # OpenCV's hue unit is 2 degrees
            A.GaussNoise(std_range=(0, 0.02), per_channel=False, p=1),
        ],
        bbox_params=A.BboxParams("yolo", min_visibility=0.25, clip=True),
    )


def augment(picture: Path) -> None:
    content = picture.read_bytes()
    label = SOURCE / "labels/train2017" / f"{picture.stem}.txt"
    text = label.read_text() if label.exists() else ""
    (OUT / "images" / picture.name).write_bytes(content)
    (OUT / "labels" / label.name).write_text(text)
    image = simplejpeg.decode_jpeg(content)
    boxes = np.array(text.split(), np.float32).reshape(-1, 5)[:, [1, 2, 3, 4, 0]]
    if MODE != "floor":
        PIPELINE.set_random_seed(int(picture.stem))
    for number in range(1, VARIANTS + 1):
        pixels = image
        if MODE != "floor":
            result = PIPELINE(image=image, bboxes=boxes)
            pixels = result["image"]
            rows = result["bboxes"].tolist()
            text = "".join(f"{c:.0f} {x:.6f} {y:.6f} {w:.6f} {h:.6f}\n" for x, y, w, h, c in rows)
        encoded = simplejpeg.encode_jpeg(pixels, 95, "RGB", "420", fastdct=False)
        (OUT / "images" / f"{picture.stem}_{number}.jpg").write_bytes(encoded)
        (OUT / "labels" / f"{picture.stem}_{number}.txt").write_text(text)


if __name__ == "__main__":
    for folder in ("images", "labels"):
        (OUT / folder).mkdir(parents=True)
    with multiprocessing.get_context("fork").Pool(WORKERS) as pool:
        pool.map(augment, sorted((SOURCE / "images/train2017").glob("*.jpg")), chunksize=2)
