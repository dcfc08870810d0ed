"""What the benchmarks share: their data, and measuring a whole process."""

import argparse
import os
import platform
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

import psutil

HERE = Path(__file__).resolve().parent
VISIONMILL = [sys.executable, "-m", "visionmill"]

os.environ.update(NO_ALBUMENTATIONS_UPDATE="1", ALBUMENTATIONS_NO_TELEMETRY="1")
# Installed packages come compiled; an editable one must not be compiled again in every run.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    beside = HERE.parents[1] / "shared/data/detection/coco128"
    options.add_argument("--coco128", type=Path, default=beside, help="the coco128 folder")
    return options


def seconds_of(*command: object) -> float:
    """Wall time of a command, start-up included."""
    os.sync()  # so that no run pays for the writes of the one before
    started = time.perf_counter()
    subprocess.run([str(word) for word in command], check=True, capture_output=True)
    return time.perf_counter() - started


def peak_megabytes(*command: object) -> float:
    """The most memory that a command and its children hold at once, shared pages counted once."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process, peak = psutil.Popen([str(word) for word in command], **quiet), 0
    while process.poll() is None:
        try:
            family = [each.memory_full_info() for each in (process, *process.children(True))]
            peak = max(peak, sum(getattr(memory, "pss", memory.rss) for memory in family))
        except psutil.Error:
            pass
        time.sleep(0.02)
    if process.returncode:
        raise RuntimeError(f"{command} ended with {process.returncode}")
    return peak / 1e6


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    packages = ("opencv-python-headless", "numpy", "simplejpeg", "albumentations")
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in packages)
    cpu = next(names, platform.processor())
    return f"{cpu}, {os.cpu_count()} cores; Python {platform.python_version()}, {versions}"
