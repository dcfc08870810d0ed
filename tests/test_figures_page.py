"""The writer of docs/speed.md, on made-up results."""

import dataclasses
import importlib
import json
import os
import re
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def page(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr(os, "environ", os.environ.copy())  # the benchmarks set variables
    yield importlib.import_module("page")
    del sys.modules["page"], sys.modules["common"]


@pytest.fixture
def results(page, tmp_path):
    """As they come back from their files."""
    target, section = page.Target, page.Section
    sections = {
        "augment": section(
            ["Two\n        lines."],
            [target("near", 5, 4.999, without_kernel=3.2), target("level", 4.5, 4.5)],
            {"Augmenting": "4.9x"},
        ),
        "feed": section(["Fed."]),
        "gil": section([], [target(f"{n} us", 100, n, " µs", True) for n in (99.9, 100)]),
    }
    for name, each in sections.items():
        origin = "older" if name == "feed" else "abc123", "2026-01-02", "a machine", "usual"
        (tmp_path / name).write_text(json.dumps(dataclasses.asdict(each) | {"origin": origin}))
    return {name: page.Result.read(tmp_path / name) for name in sections}


def test_a_target_is_met_or_missed_by_its_figure(page, results):
    lines = page.speed_page(results).splitlines()
    assert "| near | 5x | 4.99x | 3.20x | **missed** |" in lines
    assert "| level | 4.5x | 4.50x |  | met |" in lines
    assert "| 99.9 us | under 100 µs | 99 µs |  | met |" in lines
    assert "| 100 us | under 100 µs | 100 µs |  | **missed** |" in lines


def test_the_page_says_what_is_of_another_commit_or_not_measured(page, results):
    text = page.speed_page(results)
    assert text.startswith("# Speed\n\nMeasured on 2026-01-02 at commit abc123, on a machine.")
    assert "## Augmenting a folder\n\nTwo lines.\n" in text
    assert "`feed.py` was measured on 2026-01-02 at commit older.\n\nFed." in text
    assert re.search(r"## Watching\n\nNot measured yet: .*--only watch", text)


def test_only_the_table_of_the_readme_is_rewritten(page, results):
    readme = f"Before\n{page.README_START}\n| stale | 9x |\n{page.README_END}\nAfter\n"
    once = page.with_headlines(readme, results)
    assert once.startswith("Before\n") and once.endswith("\nAfter\n")
    assert "| Augmenting | 4.9x |" in once and "stale" not in once
    assert page.with_headlines(once, results) == once
    with pytest.raises(ValueError, match="needs the lines"):
        page.with_headlines("No markers", results)
