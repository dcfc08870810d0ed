"""docs/ops.md says what the registry holds."""

import runpy
from pathlib import Path

import pytest

from visionmill import ops

DOCS = Path(__file__).resolve().parents[2] / "docs"
REMEDY = "run `python docs/make_pictures.py`"


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(DOCS / "make_pictures.py"))


def test_the_page_is_current(script):
    page = (DOCS / "ops.md").read_text("utf-8")
    assert script["updated"](page) == page, REMEDY


def test_every_op_is_public_and_has_a_meaning_and_a_picture(script):
    page = (DOCS / "ops.md").read_text("utf-8")
    for kind in script["built_in"]():
        assert getattr(ops, kind.__name__) is kind
        assert kind.__doc__, f"{kind.name} needs a docstring"
        assert f"(images/ops/{kind.name}.jpg)" in page, REMEDY


def test_the_pictures_are_those_that_the_script_makes_and_are_small(script, tmp_path):
    script["make_op_pictures"](tmp_path)
    kept = list((DOCS / "images/ops").iterdir())
    expected = {"original", *(kind.name for kind in script["built_in"]())}
    assert {path.stem for path in tmp_path.iterdir()} == expected
    assert {path.stem for path in kept} == expected, REMEDY
    assert sum(path.stat().st_size for path in kept) < 700_000
