"""A recipe: ops in order, and the rules for their labels."""

from __future__ import annotations

import os
from collections.abc import Iterable
from operator import index
from typing import Annotated, ClassVar

from pydantic import Field

from visionmill._augment import linked, named, recipe_files, sensing, stereo
from visionmill._augment.draft import Draft, Occasion
from visionmill._augment.kinds import Share
from visionmill._augment.op import Op, PixelOp, with_members
from visionmill._augment.parameters import Parameters
from visionmill._augment.plan import Plan
from visionmill._augment.sources import Partners, Sources, pixels_at_hand
from visionmill._geometry.labels import LabelRules
from visionmill._geometry.superellipses import BoxRule
from visionmill._model.sample import Sample
from visionmill._runtime.errors import RecipeError, UsageError, excerpt, suggest
from visionmill._runtime.randomness import derive_key

MAX_OPS = 1000


class Settings(Parameters):
    name: ClassVar[str] = "the recipe"

    box_rule: BoxRule = "rounded"
    min_visible: Share = 0.25
    min_size: Annotated[float, Field(ge=0)] = 0.0
    ignore_value: Annotated[int, Field(ge=-(2**31), lt=2**31)] = 255


class Recipe:
    """Ops in order. Call it on a sample to get an augmented one.

    box_rule: the shape that a box with no outline stands for when it turns: `rounded`, `ellipse`
        or `corners`.
    min_visible: an object is dropped when less than this share of it is still seen.
    min_size: and when its box is narrower or lower than this many output pixels.
    ignore_value: what a semantic mask holds on padding.
    """

    def __init__(
        self,
        ops: Iterable[Op] = (),
        *,
        box_rule: BoxRule = "rounded",
        min_visible: float = 0.25,
        min_size: float = 0.0,
        ignore_value: int = 255,
    ) -> None:
        if isinstance(ops, (Op, str)):
            raise RecipeError("Recipe takes a list of ops; for a name use Recipe.named")
        self._ops = tuple(ops)
        for op in self._ops:
            if not isinstance(op, Op):
                raise RecipeError(f"{excerpt(op)} is not an op; use one such as vm.ops.Rotate()")
        settings = Settings(
            box_rule=box_rule, min_visible=min_visible, min_size=min_size, ignore_value=ignore_value
        )
        self._rules = LabelRules(**vars(settings))
        self._all_ops = list(with_members(self._ops))
        self._suited_shapes: set[tuple[object, ...]] = set()
        self._suited_forms: set[tuple[object, int]] = set()
        if len(self._all_ops) > MAX_OPS:
            raise RecipeError(f"a recipe may have at most {MAX_OPS} ops")
        pixel_ops = [op for op in self._all_ops if isinstance(op, PixelOp)]
        self._pixel_ops = list(dict.fromkeys(type(op) for op in pixel_ops))
        self._keeps_pixel_type = not any(op._makes or op._final for op in pixel_ops)
        for at, op in enumerate(self._all_ops):
            is_last = at == len(self._all_ops) - 1 and op is self._ops[-1]
            if isinstance(op, PixelOp) and op._final and not is_last:
                raise RecipeError(
                    f"{op.name} leaves the picture's range, so it must be the last op"
                )

    @classmethod
    def named(cls, name: str, *, size: int | tuple[int, int] | None = None) -> Recipe:
        """A ready recipe. `size` is the output's side, or (width, height)."""
        if name not in named.RECIPES:
            raise RecipeError(f"there is no recipe named '{name}'; {suggest(name, named.RECIPES)}")
        ops, settings = named.RECIPES[name](size)
        return cls(ops, **settings)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Recipe:
        """A recipe from a YAML file. Nothing in the file is run."""
        ops, settings = recipe_files.read(os.fspath(path), Settings)
        try:
            return cls(ops, **settings)
        except RecipeError as error:
            raise RecipeError(error.cause, file=os.fspath(path)) from None

    def to_yaml(self) -> str:
        """The text that `load` reads."""
        return recipe_files.write(self._ops, self._rules)

    @property
    def ops(self) -> tuple[Op, ...]:
        return self._ops

    def plan(
        self,
        sample: Sample,
        *,
        seed: int | None = None,
        epoch: int = 0,
        variant: int = 0,
        partners: Partners | None = None,
    ) -> Plan:
        """Draw, without touching pixels.

        The draw is a function of `seed`, `sample.key`, `epoch` and `variant`. Without a seed it is
        fresh on every call, in forked workers too.
        """
        return self._plan(_sources(sample, partners), seed, epoch, variant)

    def __call__(
        self,
        sample: Sample,
        *,
        seed: int | None = None,
        epoch: int = 0,
        variant: int = 0,
        partners: Partners | None = None,
    ) -> Sample:
        """Draw a plan as `plan` does, and apply it."""
        sources = _sources(sample, partners)
        self._check_fit(sample)
        return self._plan(sources, seed, epoch, variant)._apply(sources)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and (self._ops, self._rules) == (other._ops, other._rules)

    def __hash__(self) -> int:
        return hash((self._ops, self._rules))

    def __repr__(self) -> str:
        changed = [
            f", {name}={value!r}"
            for name, value in vars(self._rules).items()
            if value != getattr(LabelRules, name)
        ]
        return f"Recipe({list(self._ops)}{''.join(changed)})"

    def _check_fit(self, sample: Sample) -> None:
        """Every op is checked, drawn or not, so that a misfit shows on the first call."""
        for view in sample.views.values():
            like = pixels_at_hand(view)
            form = like.dtype, like.shape[2]
            if view.sensor is not None or form not in self._suited_forms:
                sensing.check_view(self._pixel_ops, self._all_ops, view, sample.key)
                if view.sensor is None and like.dtype.kind == "u":  # floats differ in range too
                    self._suited_forms.add(form)

    def _plan(self, sources: Sources, seed: int | None, epoch: int, variant: int) -> Plan:
        try:
            key = (
                os.urandom(16)
                if seed is None
                else derive_key(sources.sample.key, index(seed), index(epoch), index(variant))
            )
        except TypeError:
            raise UsageError("seed, epoch and variant must be whole numbers") from None
        sample = sources.sample
        if len(sample.views) == 1:
            return self._drawn(sources, key, epoch)
        if (shape := linked.shape_of(sample)) not in self._suited_shapes:
            linked.check_recipe(self._ops, sample)
            self._suited_shapes.add(shape)
        plan = self._drawn(sources, key, epoch)
        others = plan._exchanges(sample)  # it also refuses a draw that would make a link untrue
        if others and any(view.sensor for view in sample.views.values()):
            # RAW ops draw from the sensor of the picture that they will get.
            views = stereo.exchanged_views(sample, others)
            return self._drawn(Sources(Sample(sample.key, views), None), key, epoch)
        return plan

    def _drawn(self, sources: Sources, key: bytes, epoch: int) -> Plan:
        tracks = {}
        for name in sources.sample.views:
            tracks[name] = Draft(Occasion(sources, name, epoch), key).run_recipe(self._ops).track
        return Plan(tracks, self._rules)


def resolve(recipe: Recipe | str | os.PathLike[str], size: int | None = None) -> Recipe:
    """What a job's `recipe` argument stands for: a recipe, a name or a file."""
    if isinstance(recipe, str):
        looks_like_a_file = any(sign in recipe for sign in "./\\") or os.path.isfile(recipe)
        if recipe in named.RECIPES or not looks_like_a_file:
            return Recipe.named(recipe, size=size)
    if size is not None:
        raise UsageError("size goes with a named recipe; in your own, set it on the ops")
    return recipe if isinstance(recipe, Recipe) else Recipe.load(recipe)


def _sources(sample: Sample, partners: Partners | None) -> Sources:
    if not isinstance(sample, Sample):
        raise UsageError("a recipe takes a Sample; wrap your arrays with vm.Sample.from_arrays")
    return Sources(sample, partners)
