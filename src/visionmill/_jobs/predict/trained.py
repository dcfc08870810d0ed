"""Reading a scene as those were read that a bundle was trained on."""

from __future__ import annotations

from dataclasses import replace

from visionmill._jobs.predict.scenes import AS_STORED, SceneOptions
from visionmill._learn.detectors.base import Detector
from visionmill._learn.detectors.bundle import BundleDetector
from visionmill._runtime.errors import Problem, UsageError, warning
from visionmill._scenes.chip_record import ChipRecord, are_alike, metres_a_pixel
from visionmill._scenes.files import File
from visionmill._scenes.opening import open_scene
from visionmill._scenes.scene import Scene


def as_trained(
    options: SceneOptions, file: File, detector: Detector, problems: list[Problem]
) -> SceneOptions:
    """The options, with what the caller left open taken from the bundle."""
    if not isinstance(detector, BundleDetector):
        return options
    subject = detector.subject
    chips, stretch, depth = subject.chips, subject.statistics, subject.pixels.depth
    if chips and options.size is None:
        options = replace(options, size=chips.size)
    if options.statistics not in (None, AS_STORED):  # they bring their own bands and resolution
        return options
    bands = options.bands or (chips and chips.bands) or None
    with open_scene(file.address, bands) as scene:
        gsd = options.gsd or (_resolution(scene, chips, problems) if chips else None)
    options = replace(options, bands=bands, gsd=gsd)
    if options.statistics == AS_STORED:
        return options
    if depth != "uint8":
        if scene.dtype != depth:
            cause = (
                f"its pixels are {scene.dtype}, but the model was trained on {depth}; to run it "
                "all the same, pass --statistics none"
            )
            raise UsageError(cause, file=file.address, kind="wrong-depth")
        return replace(options, statistics=AS_STORED)
    if stretch and scene.dtype == "uint8" and not 1 < max(stretch.high) <= 255:
        cause = "it has 8 bits, so the model's statistics, which are of deeper pixels, are not used"
        problems.append(warning("other-depth", file.address, cause))
    elif stretch:
        if len(scene.bands) == len(stretch.bands):  # another sensor may order them otherwise
            stretch = replace(stretch, bands=scene.bands)
        return replace(options, statistics=replace(stretch, gsd=None))
    return options


def _resolution(scene: Scene, chips: ChipRecord, problems: list[Problem]) -> float | None:
    if chips.gsd is None:
        return None
    own, trained = metres_a_pixel(scene), f"the model was trained on pixels of {chips.gsd:.3g} m"
    if own is None:
        cause = f"{trained}; this scene's are unknown, and are taken as they are"
        problems.append(warning("no-resolution", scene.address, cause))
        return None
    if chips.resampled:
        return chips.gsd
    if are_alike(own, chips.gsd):
        return None
    cause = f"{trained}, so this scene's, of {own:.3g} m, are resampled; --gsd sets another size"
    problems.append(warning("other-resolution", scene.address, cause))
    return chips.gsd
