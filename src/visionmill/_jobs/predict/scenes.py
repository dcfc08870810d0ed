"""How a scene is read for a model, and which files are scenes."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from visionmill._codecs.pictures import file_type_of_name
from visionmill._learn.detectors.base import Detector, Thresholds, require_share
from visionmill._learn.sliding import Sweep
from visionmill._runtime.errors import Problem, UsageError, warning, whole_number
from visionmill._runtime.storage import open_storage
from visionmill._scenes.files import File, Path
from visionmill._scenes.opening import open_scene
from visionmill._scenes.statistics import STATISTICS_FILE, Statistics

AS_STORED = "none"
_LARGEST_PHOTO = 4096
_USUAL_CHIP = 300


@dataclass(frozen=True)
class SceneOptions:
    size: int | None = None
    stride: int | None = None
    merge: float | None = None
    bands: Sequence[int] | None = None
    gsd: float | None = None
    statistics: Path | Statistics | None = None
    overview: Path | None = None
    keep_crs: bool | None = None

    @property
    def given(self) -> list[str]:
        return [name for name, value in vars(self).items() if value is not None]

    def sweep(
        self,
        file: File,
        detector: Detector,
        thresholds: Thresholds,
        batch_size: int,
        problems: list[Problem],
    ) -> Sweep:
        size = min(detector.size or (_USUAL_CHIP,)) if self.size is None else self.size
        size = whole_number("size", size, 8, 8192)
        # Without an overlap, nothing would tell one cut object from two that lie side by side.
        stride = whole_number(
            "stride", size // 2 if self.stride is None else self.stride, 1, size - 1
        )
        merge = 0.5 if self.merge is None else self.merge
        require_share("merge", merge)
        statistics, bands, gsd = self._stored_statistics(), self.bands, self.gsd
        if statistics:
            bands, gsd = bands or statistics.bands, gsd or statistics.gsd
            statistics = statistics.of_bands(bands)
        scene = open_scene(file.address, bands, gsd)
        detector.require_bands(scene.channels, file.address)
        if statistics and scene.dtype == np.uint8 and max(statistics.high) > 255:
            cause = (
                f"it has 8 bits, but the statistics are of pixels up to {max(statistics.high):g}, "
                "and would darken it; leave --statistics out"
            )
            raise UsageError(cause, file=file.address, kind="bad-statistics")
        if self.statistics is None and scene.dtype != np.uint8:
            statistics = Statistics.measure([scene])
            cause = (
                f"its {scene.dtype} pixels were brought to 8 bits by its own statistics; for those "
                f"of the model's training, pass the chips' {STATISTICS_FILE} as --statistics"
            )
            problems.append(warning("own-statistics", file.address, cause))
        return Sweep(detector, scene, statistics, size, stride, thresholds, merge, batch_size)

    def _stored_statistics(self) -> Statistics | None:
        if self.statistics is None or self.statistics == AS_STORED:
            return None
        if isinstance(self.statistics, Statistics):
            return self.statistics
        path = os.fspath(self.statistics)
        is_folder = open_storage(path).kind() == "folder"
        return Statistics.load(f"{path.rstrip('/')}/{STATISTICS_FILE}" if is_folder else path)


def is_photo(file: File) -> bool:
    if file_type_of_name(file.name) in (None, "tiff"):
        return False
    with open_scene(file.address) as scene:
        return scene.crs is None and max(scene.size) <= _LARGEST_PHOTO
