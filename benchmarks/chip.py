"""Time and peak memory of `chip` on generated tiled scenes, to show that both follow the area."""

import json
import shutil
import warnings
import zlib
from pathlib import Path

import numpy as np
import rasterio
import tifffile
from common import VISIONMILL, WORKERS, Bench, Section, main, seconds_and_megabytes, table

TILE, KINDS_OF_TILE = 512, 16
CRS, WEST, NORTH, PIXEL = "EPSG:32616", 500_000, 4_000_000, 0.5
COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0)}


def _tile(kind: int) -> tuple[bytes, list[tuple[str, np.ndarray]]]:
    """Dark ground with one rectangle in each quarter."""
    random = np.random.default_rng(kind)
    y, x = np.ogrid[:TILE, :TILE]
    pixels = np.repeat((30 + x // 16 + y // 32).astype(np.uint8)[:, :, None], 3, axis=2)
    objects = []
    for corner in np.ndindex(2, 2):
        start = np.array(corner) * TILE // 2 + random.integers(4, TILE // 2 - 44, 2)
        left, top, right, bottom = box = np.concatenate([start, start + random.integers(16, 41, 2)])
        name = str(random.choice(list(COLOURS)))
        pixels[top:bottom, left:right] = COLOURS[name]
        objects.append((name, box))
    return zlib.compress(pixels.tobytes()), objects


def make_scene(path: Path, side: int) -> Path:
    """Write a tiled RGB GeoTIFF with painted rectangles; returns their GeoJSON, beside it.

    A few tiles are compressed once and repeated, so even 40,000 a side takes only a moment.
    """
    tiles, count = [_tile(kind) for kind in range(KINDS_OF_TILE)], -(-side // TILE)
    kinds = np.random.default_rng(0).integers(KINDS_OF_TILE, size=(count, count))
    tifffile.imwrite(
        path, (tiles[kind][0] for kind in kinds.flat), shape=(side, side, 3), dtype=np.uint8,
        tile=(TILE, TILE), compression="zlib", photometric="rgb", metadata=None,
    )  # fmt: skip
    not_yet_placed = warnings.catch_warnings(action="ignore")
    with not_yet_placed, rasterio.open(path, "r+") as scene:
        scene.crs, scene.transform = CRS, rasterio.Affine(PIXEL, 0, WEST, 0, -PIXEL, NORTH)
    features = []
    for (row, column), kind in np.ndenumerate(kinds):
        for name, box in tiles[kind][1]:
            left, top, right, bottom = np.minimum(box + (column * TILE, row * TILE) * 2, side)
            if left < right and top < bottom:
                corners = (left, top), (left, bottom), (right, bottom), (right, top), (left, top)
                ring = [[WEST + x * PIXEL, NORTH - y * PIXEL] for x, y in corners]
                geometry = {"type": "Polygon", "coordinates": [ring]}
                properties = {"class_name": name}
                features.append({"type": "Feature", "properties": properties, "geometry": geometry})
    crs = {"type": "name", "properties": {"name": CRS}}
    labels = path.with_suffix(".geojson")
    labels.write_text(json.dumps({"type": "FeatureCollection", "crs": crs, "features": features}))
    return labels


def measure(bench: Bench) -> Section:
    rows, scene, out = [], bench.scratch / "scene.tif", bench.scratch / "chips"
    for side in bench.size((1_000,), (5_000, 15_000), (10_000, 20_000, 40_000)):
        make_scene(scene, side)
        command = *VISIONMILL, "chip", scene, out, "--workers", WORKERS
        seconds, peak = seconds_and_megabytes(*command, pause=0.5)
        chips = sum(1 for _ in out.rglob("*.png"))
        rows.append([f"{side:,}", f"{chips:,}", f"{seconds:.1f}", f"{peak:.0f}"])
        shutil.rmtree(out)
    method = """Whole commands on generated tiled scenes, one run each. Their ground is smooth; real
        imagery takes longer to decode and encode."""
    return Section([method, table(["`chip`, pixels a side", "Chips", "Seconds", "Peak MB"], rows)])


if __name__ == "__main__":
    main(measure)
