"""Compiles the optional C library into the wheel. `python hatch_build.py` builds it in place.

Without a working compiler the wheel is pure Python, and does all the same work with OpenCV.
"""

import os
import runpy
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCES = Path(__file__).parent / "src/visionmill/_native"
# No fused multiply-adds but those written, so that every compiler gives the same pixels.
FLAGS = ["-O2", "-std=gnu11", "-ffp-contract=off", "-shared", "-fPIC", "-s"]


def compile_into(folder: Path) -> Path | None:
    library = folder / runpy.run_path(str(SOURCES / "library.py"))["file_name"]()
    if library.exists():
        return library
    partial = library.with_suffix(".partial")
    try:
        if os.name != "posix":
            raise OSError("it is written for Linux and macOS")
        compiler = shlex.split(os.environ.get("CC") or "cc")
        subprocess.run([*compiler, *FLAGS, "-o", partial, *sorted(SOURCES.glob("*.c"))], check=True)
        partial.replace(library)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        print(f"visionmill is built without its C library: {error}", file=sys.stderr)
        return None
    for outdated in set(folder.glob("native-*.so")) - {library}:
        outdated.unlink()
    return library


class NativeLibrary(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        if version == "editable":
            compile_into(SOURCES)
        elif library := compile_into(Path(self._scratch.name)):
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data["force_include"][str(library)] = f"visionmill/_native/{library.name}"
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()


if __name__ == "__main__":
    sys.exit(0 if compile_into(SOURCES) else 1)
