"""The example learns, on real photos."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "learn_filters.py"


def test_the_score_rises(coco128):
    pytest.importorskip("torch")
    done = subprocess.run([sys.executable, EXAMPLE, coco128, "50"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    dark, untrained, trained = map(float, re.findall(r"([\d.]+) dB", done.stdout))
    assert trained > max(dark, untrained) + 4
