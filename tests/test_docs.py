"""The docs are true: their examples run and their links lead somewhere."""

import doctest
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import visionmill as vm

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLE = re.compile(r"^```(python|yaml|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda p: p.name
)
def test_examples_run(page, tmp_path):
    """In order, beside the demo's data. A block that starts with `# name.ext` is that file."""
    vm.demo(tmp_path / "visionmill-demo")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    script = ["import subprocess"]
    for language, text in EXAMPLE.findall(page.read_text()):
        if named := re.match(r"# (\w+\.(py|yaml))\n", text):
            (tmp_path / named[1]).write_text(text)
        elif language == "python":
            script.append(text)
        elif language == "console":
            commands = re.findall(r"^\$ (.*)", text, re.MULTILINE)
            script += [f"subprocess.run({line!r}, shell=True, check=True)" for line in commands]
    (tmp_path / "page.py").write_text("\n".join(script))
    done = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, env=os.environ | {"PATH": path},
        capture_output=True, text=True,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr


def test_links_lead_somewhere():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\(([^):#]+)[)#]", page.read_text())
    ]
    assert links and not [link for page, link in links if not (page.parent / link).exists()]


def test_docstring_examples():
    files = [file for file in (ROOT / "src").rglob("*.py") if ">>>" in file.read_text()]
    names = [".".join(file.relative_to(ROOT / "src").with_suffix("").parts) for file in files]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert results and all(result.attempted and not result.failed for result in results)


def test_every_public_name_loads_and_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    for name in dir(vm):
        assert getattr(vm, name).__doc__ and name in text, name
