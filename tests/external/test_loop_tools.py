"""The guard, the log and the settings."""

import copy
import logging
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import visionmill as vm
from visionmill import training

DEFAULTS = {
    "steps": 10,
    "name": "a",
    "optimiser": {"rate": 0.1, "betas": (0.9, 0.99), "fused": False},
    "limit": None,
    "extra": {},
}


def test_the_tools_load_without_torch_and_are_documented():
    script = "import sys, visionmill.training; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
    page = (Path(__file__).parents[2] / "docs/reference/training.md").read_text()
    assert all(name in page and getattr(training, name).__doc__ for name in training.__all__)


@given(st.lists(st.sampled_from([0.0, 5.0, 5.1, math.nan, math.inf, -math.inf])), st.integers(1, 4))
def test_the_guard_trips_on_the_first_long_row_and_names_it(losses, patience):
    guard = training.LossGuard(patience=patience, threshold=5)
    marks = "".join(
        "." if guard.accepts(v, [f"k{at}", "k"]) else "x" for at, v in enumerate(losses)
    )
    assert marks == "".join("." if value in (0, 5) else "x" for value in losses)
    first = marks.find("x" * patience)
    assert guard.tripped == (first >= 0)
    if guard.tripped:
        assert sorted(guard.keys) == sorted(["k", *(f"k{first + at}" for at in range(patience))])
    guard.reset()
    assert not guard.tripped and not guard.keys


def test_the_log_and_its_host_do_not_meet(tmp_path, capsys, caplog):
    root = logging.getLogger()
    before = root.level, list(root.handlers)
    for word in ("first", "zweite \udcff"):
        with training.open_log(tmp_path / "logs/a.log", console=word == "first") as log:
            log.info("%s", word)
            logging.getLogger("visionmill").warning("the host's")
    lines = (tmp_path / "logs/a.log").read_text().splitlines()
    assert [line.partition(" INFO ")[2] for line in lines] == ["first", r"zweite \udcff"]
    assert capsys.readouterr().err == "first\n" and caplog.messages == ["the host's"] * 2
    assert (root.level, root.handlers) == before


def test_overrides_follow_the_file_and_take_their_defaults_type(tmp_path):
    before, file = copy.deepcopy(DEFAULTS), tmp_path / "c.yaml"
    file.write_text("steps: 1e3\nname: no\noptimiser:\n  rate: 1e-3\n  fused: yes\nextra:\n")
    changes = ["optimiser.rate=2", "optimiser.betas=[0.5, 1]", "limit=3", "extra.a=b=c"]
    expected = {
        "steps": 1000,
        "name": "no",
        "optimiser": {"rate": 2.0, "betas": (0.5, 1.0), "fused": True},
        "limit": 3,
        "extra": {"a": "b=c"},
    }
    assert repr(training.configure(DEFAULTS, changes, file=file)) == repr(expected)
    assert training.configure(DEFAULTS, expected) == expected and before == DEFAULTS


@given(st.text())
def test_text_stays_as_it_was_typed(text):
    assert training.configure(DEFAULTS, [f"name={text}"]) == DEFAULTS | {"name": text}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["optimiser.rat=1"], "no setting 'optimiser.rat'; did you mean 'rate'"),
        ({"optimiser": {"momentum": 1}}, "no setting 'optimiser.momentum'"),
        (["steps=1.5"], "'steps' must be a whole number"),
        ({"steps": True}, "'steps' must be a whole number"),
        (["steps.a=1"], "'steps' must be a whole number"),
        (["optimiser.rate=0,1"], "must be a number, not '0,1'"),
        (["optimiser.rate=nan"], "must be a number"),
        (["optimiser.fused=maybe"], "true or false"),
        (["optimiser=sgd"], "such as optimiser.rate"),
        (["steps"], "name=value"),
    ],
)
def test_a_wrong_override_is_named(change, message):
    with pytest.raises(vm.UsageError, match=message):
        training.configure(DEFAULTS, change)


def test_a_wrong_key_in_a_file_has_its_line(tmp_path):
    (tmp_path / "c.yaml").write_text("steps: 1\noptimiser:\n  fuse: true\n")
    with pytest.raises(vm.UsageError, match=r"c\.yaml, line 3: .*did you mean 'fused'"):
        training.configure(DEFAULTS, file=tmp_path / "c.yaml")


def test_defaults_that_are_paths_or_numpy_numbers_keep_their_kind():
    defaults = {"out": Path("a"), "rate": np.float64(0.1), "steps": np.int64(3)}
    settings = training.configure(defaults, ["out=b", "rate=2e-1", "steps=4"])
    assert settings == {"out": Path("b"), "rate": 0.2, "steps": 4}


def test_the_guard_names_no_row_of_padding_and_takes_one_number():
    guard = training.LossGuard(patience=1)
    assert not guard.accepts(float("nan"), ["a", ""]) and guard.keys == ["a"]
    with pytest.raises(vm.UsageError, match="one number"):
        guard.accepts(np.ones(3))
