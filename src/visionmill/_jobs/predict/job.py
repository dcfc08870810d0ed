"""The `predict` function."""

from __future__ import annotations

import functools
import os
import threading
import time
from collections.abc import Sequence
from typing import Unpack

import numpy as np

from visionmill._codecs.pictures import encode_picture, file_type_of_name
from visionmill._formats.base import Catalogue, Reader, Reading
from visionmill._formats.dataset import open_reader, require_pictures
from visionmill._formats.reading.label_copies import LabelCopies
from visionmill._formats.registry import format_name
from visionmill._jobs.arguments import (
    Controls,
    OnProgress,
    entries_of_split,
    read_options,
    require_paths,
)
from visionmill._jobs.convert.copying import Copying
from visionmill._jobs.placement import check_apart
from visionmill._jobs.predict.maps import MAP_FORMATS, encode_map, map_crs, refuse_foreign_map
from visionmill._jobs.predict.one_file import OnePicture, SceneLabels
from visionmill._jobs.predict.overview import draw_overview
from visionmill._jobs.predict.pictures import InBatches, Predicted, catalogue_of
from visionmill._jobs.predict.resident import load_resident
from visionmill._jobs.predict.scenes import SceneOptions, is_photo
from visionmill._jobs.predict.trained import as_trained
from visionmill._jobs.predict.writing import PredictResult, Writing
from visionmill._learn.detectors.base import Thresholds
from visionmill._learn.detectors.class_names import Names
from visionmill._learn.detectors.loading import Model
from visionmill._learn.sliding import Sweep, moved
from visionmill._model.instances import NO_INSTANCES
from visionmill._runtime.errors import UsageError, whole_number
from visionmill._runtime.executors import Executor, Serial, is_cluster, make_executor, near_the_data
from visionmill._runtime.storage import open_storage, write_file
from visionmill._scenes.files import File, Path
from visionmill._scenes.opening import is_scene_file

_SCORE_FOR_PICTURES, _SCORE_FOR_SCENES = 0.25, 0.5
_OF_FILES = ("json", "csv", "txt", "xml", "shp", "kml", "tif", "tiff", "png", "jpg", "jpeg")


def predict(
    model: Model,
    src: Path,
    out: Path,
    *,
    split: str | None = None,
    to: str | None = None,
    score: float | None = None,
    nms: float = 0.45,
    classes: Names | Path | None = None,
    layout: str | None = None,
    input_size: int | None = None,
    batch_size: int = 8,
    device: str = "auto",
    whole: bool = False,
    size: int | None = None,
    stride: int | None = None,
    merge: float | None = None,
    bands: Sequence[int] | None = None,
    gsd: float | None = None,
    statistics: Path | None = None,
    keep_crs: bool = False,
    overview: Path | None = None,
    strict: bool = False,
    prune: bool = False,
    workers: int | None = None,
    executor: str = "auto",
    address: str | None = None,
    stop: threading.Event | None = None,
    on_progress: OnProgress | None = None,
    **reading: Unpack[Reading],
) -> PredictResult:
    """Run a detector on a picture, a dataset or a scene, and write what it finds.

    model: an ONNX file, a Hugging Face name or folder, or a function from a list of pictures to
        their detections.
    out: a folder, in the format `to` (COCO by default); or for a scene, a .geojson or .gpkg file.
    score: the least that is kept; 0.25 for pictures and 0.5 for scenes.
    classes: the model's class names, or a file of them.
    whole: show the model a single file at once, however large it is.
    size, stride, merge, bands, gsd, statistics, keep_crs, overview: for scenes.
    executor, address, workers: `ray` shares the work out. Otherwise the model has all the cores.
    """
    started = time.perf_counter()
    require_paths(predict, src)
    options = SceneOptions(size, stride, merge, bands, gsd, statistics, overview, keep_crs or None)
    format = _format_of(os.fspath(out), to)
    opening = read_options(predict, reading, copies=LabelCopies(out))
    stop = stop or threading.Event()
    controls = Controls(strict, prune, workers, executor, address, stop, on_progress)
    file = File.at(src) if is_scene_file(src) and open_storage(src).kind() != "folder" else None
    for_scenes = options.given + [format] * (format in MAP_FORMATS)
    if for_scenes and (whole or not file):
        cause = f"{for_scenes[0]} is for one scene's file, seen by windows"
        raise UsageError(cause, file=os.fspath(src))
    if file and split:
        raise UsageError("a single file has no splits", file=file.address)
    is_scene = file and not whole and (for_scenes or not is_photo(file))
    usual = _SCORE_FOR_SCENES if is_scene else _SCORE_FOR_PICTURES
    thresholds = Thresholds(usual if score is None else score, nms)
    batch_size = whole_number("batch_size", batch_size, 1, 4096)
    if not is_cluster(controls.workforce()) and workers is not None:
        raise UsageError("the model uses every core, so workers is only for --executor ray")
    source: Reader = OnePicture(file) if file else open_reader(src, opening)
    source.doubt = None  # it is about labels
    require_pictures(source)
    entries = entries_of_split(source, split)
    if format not in MAP_FORMATS:
        check_apart(source, open_storage(out))
    detector = load_resident(
        model, classes=classes, layout=layout, input_size=input_size, device=device
    )
    workforce = make_executor(executor, workers, address, gpu=detector.device == "cuda")
    result = PredictResult(format=format, classes=detector.classes, device=detector.device)
    result.problems += detector.problems
    task = opening.task if opening.task == "detect" else None
    writing = Writing(out, Copying(format, task, opening.voc_origin), result, controls)
    if format not in MAP_FORMATS:
        writing.check()
    if file and is_scene:
        options = as_trained(options, file, detector, result.problems)
        sweep = options.sweep(file, detector, thresholds, batch_size, result.problems)
        with sweep.scene:
            _predict_scene(file, sweep, options, writing, workforce)
    else:
        predicted = Predicted(source, entries, detector, thresholds, batch_size)
        batches = InBatches(workforce, batch_size) if is_cluster(workforce) else predicted
        writing.dataset(predicted, batches)
        opening.copies.keep()
    result.seconds = time.perf_counter() - started
    return result


def _predict_scene(
    file: File, sweep: Sweep, options: SceneOptions, writing: Writing, executor: Executor
) -> None:
    scene, detector, result = sweep.scene, sweep.detector, writing.result
    catalogue = catalogue_of(detector, Catalogue())
    # All that can be refused is, before the long part.
    crs = None
    if result.format in MAP_FORMATS:
        crs = map_crs(scene, result.format, bool(options.keep_crs))
        refuse_foreign_map(os.fspath(writing.out))
    else:
        writing.copying.writer(SceneLabels(file, scene.size, NO_INSTANCES, catalogue, None))
    overview = options.overview and os.fspath(options.overview)
    if overview and file_type_of_name(overview) not in ("png", "jpeg"):
        raise UsageError("an overview must be a .png or .jpg file", file=overview)
    if overview and open_storage(overview).location() == file.folder.location(file.name):
        raise UsageError("the overview would replace the scene", file=overview)

    objects, result.windows, result.blank, result.pending = sweep.run(
        writing.controls.stop, writing.controls.on_progress or (lambda done, total: None), executor
    )
    if result.pending:
        return
    if crs:
        content = encode_map(
            objects, detector.classes, detector.class_ids, scene, result.format, crs
        )
        write_file(os.fspath(writing.out), content)
        result.samples, result.processed, result.instances = 1, 1, len(objects)
    else:
        stored = moved(objects, np.divide(scene.stored_size, scene.size).tolist(), (0, 0))
        settings = (
            detector.identity, sweep.thresholds, sweep.size, sweep.stride, sweep.merge,
            sweep.statistics, scene.bands, scene.size, scene.stamp(),
        )  # fmt: skip
        writing.dataset(SceneLabels(file, scene.stored_size, stored, catalogue, settings), Serial())
    if overview:
        draw = functools.partial(draw_overview, scene, sweep.statistics, objects, detector.classes)
        picture = near_the_data(executor, draw)
        write_file(overview, encode_picture(picture, file_type_of_name(overview) or "png", 90))


def _format_of(out: str, to: str | None) -> str:
    extension = os.path.splitext(out)[1][1:].lower()
    by_name = extension if extension in MAP_FORMATS else None
    asked = to and to.lower().replace("geopackage", "gpkg")
    if extension in _OF_FILES and asked not in MAP_FORMATS and open_storage(out).kind() != "folder":
        cause = f"no single .{extension} file is written; give a folder, a .geojson or a .gpkg"
        raise UsageError(cause, file=out)
    if by_name and asked not in (None, by_name):
        raise UsageError(f"its name says {by_name}, but the format asked for is {to}", file=out)
    return by_name or (asked if asked and asked in MAP_FORMATS else format_name(to or "coco"))
