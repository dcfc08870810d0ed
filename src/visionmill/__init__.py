"""Fast training data for computer vision, with every label kept on its object.

The names below are the public surface. Each loads on first use, so importing this is instant.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from visionmill._version import __version__ as __version__

if _TYPE_CHECKING:
    from visionmill import flow as flow
    from visionmill import isp as isp
    from visionmill import ops as ops
    from visionmill import training as training
    from visionmill._adapters.compose import Compose as Compose
    from visionmill._augment.developing import develop as develop
    from visionmill._augment.plan import Plan as Plan
    from visionmill._augment.recipe import Recipe as Recipe
    from visionmill._formats.dataset import Dataset as Dataset
    from visionmill._formats.dataset import open as open
    from visionmill._jobs.augment.job import augment as augment
    from visionmill._jobs.benching import bench as bench
    from visionmill._jobs.check.job import check as check
    from visionmill._jobs.chip.job import chip as chip
    from visionmill._jobs.convert.job import convert as convert
    from visionmill._jobs.demoing import demo as demo
    from visionmill._jobs.doctoring import doctor as doctor
    from visionmill._jobs.evaluate.job import evaluate as evaluate
    from visionmill._jobs.inspecting import inspect as inspect
    from visionmill._jobs.listing import recipes as recipes
    from visionmill._jobs.pack.job import pack as pack
    from visionmill._jobs.pack.verifying import verify as verify
    from visionmill._jobs.predict.job import predict as predict
    from visionmill._jobs.previewing import preview as preview
    from visionmill._jobs.split.job import split as split
    from visionmill._jobs.train.export import export as export
    from visionmill._jobs.train.job import train as train
    from visionmill._jobs.windows.job import windows as windows
    from visionmill._loading.batch import Batch as Batch
    from visionmill._loading.loader import Loader as Loader
    from visionmill._loading.replay.pool import ReplayPool as ReplayPool
    from visionmill._model.instances import Instances as Instances
    from visionmill._model.links import Camera as Camera
    from visionmill._model.links import Link as Link
    from visionmill._model.sample import Sample as Sample
    from visionmill._model.sample import View as View
    from visionmill._model.sensor import Sensor as Sensor
    from visionmill._model.shapes import Mask as Mask
    from visionmill._model.shapes import Polygon as Polygon
    from visionmill._runtime.errors import InputError as InputError
    from visionmill._runtime.errors import OutputError as OutputError
    from visionmill._runtime.errors import Problem as Problem
    from visionmill._runtime.errors import RecipeError as RecipeError
    from visionmill._runtime.errors import UsageError as UsageError
    from visionmill._runtime.errors import VisionmillError as VisionmillError
    from visionmill._runtime.errors import VisionmillWarning as VisionmillWarning

_MODULES = (
    "flow",
    "isp",
    "ops",
    "training",
)
_HOMES = {
    name: module
    for module, names in {
        "_adapters.compose": "Compose",
        "_augment.developing": "develop",
        "_augment.plan": "Plan",
        "_augment.recipe": "Recipe",
        "_formats.dataset": "Dataset open",
        "_jobs.augment.job": "augment",
        "_jobs.benching": "bench",
        "_jobs.check.job": "check",
        "_jobs.chip.job": "chip",
        "_jobs.convert.job": "convert",
        "_jobs.demoing": "demo",
        "_jobs.doctoring": "doctor",
        "_jobs.evaluate.job": "evaluate",
        "_jobs.inspecting": "inspect",
        "_jobs.listing": "recipes",
        "_jobs.pack.job": "pack",
        "_jobs.pack.verifying": "verify",
        "_jobs.predict.job": "predict",
        "_jobs.previewing": "preview",
        "_jobs.split.job": "split",
        "_jobs.windows.job": "windows",
        "_jobs.train.export": "export",
        "_jobs.train.job": "train",
        "_loading.batch": "Batch",
        "_loading.loader": "Loader",
        "_loading.replay.pool": "ReplayPool",
        "_model.instances": "Instances",
        "_model.links": "Camera Link",
        "_model.sample": "Sample View",
        "_model.sensor": "Sensor",
        "_model.shapes": "Mask Polygon",
        "_runtime.errors": "InputError OutputError Problem RecipeError UsageError VisionmillError "
        "VisionmillWarning",
    }.items()
    for name in names.split()
}

if not _TYPE_CHECKING:  # a type checker would take any misspelt name for one of these

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return _import_module(f"visionmill.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'visionmill' has no attribute '{name}'")
        value = globals()[name] = getattr(_import_module(f"visionmill.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted(["__version__", *_MODULES, *_HOMES])
