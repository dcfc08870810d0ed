"""The plain way to make windows: float16 arrays for each, saved in one .npz.

Usage: windows_peer.py SOURCE LABELS OUT.npz. It reads a folder's frames for each window, and a
video once from start to end. It has the defaults of `visionmill windows`.
"""

import sys
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np

PAST, FUTURE, STRIDE, SIDE, SIGMA = (0, -5, -10, -15, -20), 15, 2, 320, 16


def small(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(cv2.resize(image, (SIDE, SIDE)), cv2.COLOR_BGR2RGB)


def frames_of(source: Path):
    """How many there are, their height and width, and a function that gives one."""
    if source.is_dir():
        files = sorted(map(str, source.glob("*.jpg")))
        return len(files), cv2.imread(files[0]).shape[:2], lambda at: small(cv2.imread(files[at]))
    capture, frames = cv2.VideoCapture(str(source)), []
    while (image := capture.read()[1]) is not None:
        frames.append(small(image))
        shape = image.shape[:2]
    return len(frames), shape, frames.__getitem__


def main(source: str, labels: str, out: str) -> None:
    count, (height, width), load = frames_of(Path(source))
    boxes, scale = defaultdict(list), np.array([SIDE / width, SIDE / height] * 2)
    for number, _, x, y, w, h in np.loadtxt(labels, delimiter=",")[:, :6]:
        boxes[int(number) - 1].append((np.array([x, y, x + w, y + h]) * scale).clip(0, SIDE))
    bases, centres = range(-min(PAST), count - FUTURE, STRIDE), np.arange(SIDE, dtype="f4") + 0.5
    rgb = np.zeros((len(bases), len(PAST), SIDE, SIDE, 3), np.float16)
    mask = np.zeros((len(bases), len(PAST), SIDE, SIDE, 1), np.float16)
    target = np.zeros((len(bases), SIDE, SIDE, 1), np.float16)
    for row, base in enumerate(bases):
        for view, offset in enumerate(PAST):
            rgb[row, view] = load(base + offset).astype(np.float32) / 255
            for x1, y1, x2, y2 in (box.round().astype(int) for box in boxes[base + offset]):
                mask[row, view, y1:y2, x1:x2] = 1
        heat = np.zeros((SIDE, SIDE), np.float32)
        for box in boxes[base + FUTURE]:
            x, y = (np.exp(-((centres - c) ** 2) / (2 * SIGMA**2)) for c in (box[:2] + box[2:]) / 2)
            heat = np.maximum(heat, np.outer(y, x))
        target[row, :, :, 0] = heat
    np.savez(out, rgb=rgb, mask=mask, target=target)


if __name__ == "__main__":
    main(*sys.argv[1:])
