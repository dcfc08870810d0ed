"""Small datasets in their publishers' layouts, written without the code under test.

Every scene is a texture of its own that slides by a step of its own, so a picture that is paired
with the wrong one, or with the wrong truth, does not match.
"""

import struct

import cv2
import numpy as np
from support import encoded, write

WIDTH, HEIGHT = 96, 64
FOCAL, BASELINE = 100.0, 0.5
CENTRE = 40.0, 30.0  # as files give it


def step_of(scene):
    return 2 + scene % 3, -1 - scene % 2


def disparity_of(scene):
    return 4 + scene % 3


def frame(scene, time=0, right=False, dim=False):
    noise = np.random.default_rng(scene).random((HEIGHT + 40, WIDTH + 60, 3), np.float32)
    world = cv2.normalize(cv2.GaussianBlur(noise, (0, 0), 1.5), None, 0, 255, cv2.NORM_MINMAX)
    x, y = np.array([30, 10]) - time * np.array(step_of(scene)) + [right * disparity_of(scene), 0]
    return (world[y : y + HEIGHT, x : x + WIDTH] * (0.7 if dim else 1)).astype(np.uint8)


def flow_of(scene, way=1):
    return np.full((HEIGHT, WIDTH, 2), way * np.array(step_of(scene)), np.float32)


def disparity_map(scene):
    return np.full((HEIGHT, WIDTH), disparity_of(scene), np.float32)


def flo(flow):
    return struct.pack("<fii", 202021.25, *flow.shape[1::-1]) + flow.astype("<f4").tobytes()


def pfm(values):
    if values.ndim == 3:
        values = np.dstack([values, values[:, :, 0] * 0])[:, :, 2::-1]
    return cv2.imencode(".pfm", values)[1].tobytes()


def kitti_png(values, visible_only=False):
    valid = np.ones(values.shape[:2], np.uint16)
    valid[:8] = 0
    valid[:, : 20 * visible_only] = 0
    if values.ndim == 2:
        stored = values * 256 * valid
    else:
        stored = np.dstack([valid, (values[:, :, ::-1] * 64 + 32768) * valid[:, :, None]])
    return cv2.imencode(".png", stored.astype(np.uint16))[1].tobytes()


def kitti_calibration(key="P_rect_0"):
    rows = [
        f"{key}{n}: {FOCAL} 0 {CENTRE[0]} {-FOCAL * x} 0 {FOCAL} {CENTRE[1]} 0 0 0 1 0\n"
        for n, x in enumerate((0, 0.6, -0.06, BASELINE - 0.06))
    ]
    return "calib_time: 09-Jan-2012 13:57:47\n" * (key != "P") + "".join(rows)


def kitti(root, year=2015, scenes=2, truths=("flow", "disp")):
    cameras = ("image_2", "image_3") if year == 2015 else ("colored_0", "colored_1")
    files = {}
    for part, numbers in (("training", range(scenes)), ("testing", [0])):
        for number in numbers:
            name, scene = f"{number:06}", number + 50 * (part == "testing")
            for time in (0, 1):
                for right, camera in enumerate(cameras):
                    picture = frame(scene, time, right)
                    files[f"{part}/{camera}/{name}_1{time}.png"] = encoded(picture)
                    if year == 2012:
                        files[f"{part}/image_{right}/{name}_1{time}.png"] = encoded(picture[..., 0])
            if year == 2015:
                files[f"{part}/calib_cam_to_cam/{name}.txt"] = kitti_calibration()
            else:
                files[f"{part}/calib/{name}.txt"] = kitti_calibration("P")
            for kind in ("occ", "noc") if part == "training" else ():
                maps = {f"flow_{kind}": flow_of(scene)}
                for end in ("_0", "_1") if year == 2015 else [""]:
                    maps[f"disp_{kind}{end}"] = disparity_map(scene)
                for folder, values in maps.items():
                    if folder.startswith(truths):
                        files[f"{part}/{folder}/{name}_10.png"] = kitti_png(values, kind == "noc")
    return write(root, files)


def sintel(root):
    files, invalid = {}, np.zeros((HEIGHT, WIDTH), np.uint8)
    invalid[:5, :7] = 255
    for part, scene, name in (
        ("training", 0, "alley_1"),
        ("training", 1, "alley_2"),
        ("test", 2, "wall"),
    ):
        for time in range(3):
            for rendering in ("clean", "final", "albedo")[: 2 + (part == "training")]:
                picture = encoded(frame(scene, time, dim=rendering != "clean"))
                files[f"{part}/{rendering}/{name}/frame_{time + 1:04}.png"] = picture
            if part == "training":
                files[f"{part}/invalid/{name}/frame_{time + 1:04}.png"] = encoded(invalid)
            if part == "training" and time < 2:
                files[f"{part}/flow/{name}/frame_{time + 1:04}.flo"] = flo(flow_of(scene))
    return write(root, files)


def chairs(root):
    files = {"FlyingChairs_train_val.txt": "1\n2\n1\n"}
    for scene in range(3):
        files[f"data/{scene + 1:05}_flow.flo"] = flo(flow_of(scene))
        for time in (0, 1):
            files[f"data/{scene + 1:05}_img{time + 1}.ppm"] = encoded(frame(scene, time), "PPM")
    return write(root, files)


def things(root):
    files = {}
    for scene, name in enumerate(("TRAIN/A/0000", "TRAIN/B/0000", "TEST/A/0000")):
        for right, side in enumerate(("left", "right")):
            for time in (0, 1):
                number = f"{time + 9:04}"
                for rendering in ("clean", "final"):
                    picture = encoded(frame(scene, time, right, rendering == "final"))
                    files[f"frames_{rendering}pass/{name}/{side}/{number}.png"] = picture
                files[f"disparity/{name}/{side}/{number}.pfm"] = pfm(disparity_map(scene))
                for way, sign in (("future", 1), ("past", -1)):
                    file = f"OpticalFlowInto{way.title()}_{number}_{side[0].upper()}.pfm"
                    files[f"optical_flow/{name}/into_{way}/{side}/{file}"] = pfm(
                        flow_of(scene, sign)
                    )
    return write(root, files)


def middlebury_stereo(root):
    cam = "[100 0 {}; 0 100 30; 0 0 1]".format
    files = {}
    for scene, name in enumerate(("train/Piano-perfect", "train/Pipes-perfect", "test/Hoops")):
        text = (
            f"cam0={cam(40)}\ncam1={cam(46)}\ndoffs=6\nbaseline=80\nwidth=96\nheight=64\nndisp=9\n"
        )
        files[f"{name}/calib.txt"] = text
        for side in (0, 1):
            files[f"{name}/im{side}.png"] = encoded(frame(scene, 0, side))
            if name.startswith("train"):
                files[f"{name}/disp{side}.pfm"] = pfm(disparity_map(scene))
    return write(root, files)


def middlebury_flow(root):
    files = {"other-gt-flow/Venus/flow10.flo": flo(flow_of(0))}
    for scene, name in enumerate(("other-data/Venus", "other-data/Beanbags", "eval-data/Army")):
        files |= {f"{name}/frame{10 + t:02}.png": encoded(frame(scene, t)) for t in (-1, 0, 1)}
    return write(root, files)


def match(first, second, values, valid=None):
    """The correlation of the first picture with the second, warped by flow or left disparity."""
    first, second = (np.asarray(each, np.float32).mean(axis=2) for each in (first, second))
    flow = values if values.ndim == 3 else np.dstack([-values, np.zeros(values.shape)])
    known = (np.abs(flow) < 1e9).all(axis=2) & (True if valid is None else valid)
    grid = np.dstack(np.meshgrid(*map(np.arange, first.shape[::-1])))
    places = (grid + np.where(known[:, :, None], flow, 0)).astype(np.float32)
    known &= ((places >= 0) & (places <= np.subtract(first.shape[::-1], 1))).all(axis=2)
    assert known.mean() > 0.3
    return np.corrcoef(first[known], cv2.remap(second, places, None, cv2.INTER_LINEAR)[known])[0, 1]
