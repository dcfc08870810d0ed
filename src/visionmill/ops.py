"""The ops that recipes are made of, and what it takes to write one of your own."""

from visionmill._augment import ops as _catalogue
from visionmill._augment.kinds import IntRange, Range, Spread
from visionmill._augment.op import GeometricOp, Op, PixelOp
from visionmill._augment.ops import *  # noqa: F403

__all__ = ["GeometricOp", "IntRange", "Op", "PixelOp", "Range", "Spread"]
__all__ += _catalogue.__all__
