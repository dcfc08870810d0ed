"""Run the benchmarks, then write docs/speed.md and the README's table from their results.

Each result is kept in .figures/, so a section can be run again alone, and a stopped run goes on
with --resume. `watch` comes last, since it takes 20 minutes and needs no quiet machine. With
--quick, the page is written into .figures/quick/ and the README is left alone.
"""

import datetime
import json
import subprocess
import sys
import time
from pathlib import Path

import page
from common import HERE, machine, parser

from visionmill._native.kernels import why_missing

ROOT = HERE.parent
SOAK = "watch"


def git(*words: str) -> str:
    return subprocess.run(["git", *words], cwd=ROOT, capture_output=True, text=True).stdout.strip()


def commit() -> str:
    is_changed = bool(git("status", "--porcelain", "--", "src", "benchmarks"))
    return (git("rev-parse", "--short", "HEAD") or "unknown") + " with changes" * is_changed


def run(name: str, data: Path, scale: str, kept: Path) -> bool:
    """Whether it succeeded. If not, its earlier result stays."""
    fresh, log = kept / f"{name}.part", kept / f"{name}.log"
    command = [sys.executable, HERE / f"{name}.py", "--data", data, "--save", fresh]
    command += [] if scale == "usual" else [f"--{scale}"]
    native = f"no C library, since {why_missing()}" if why_missing() else "with the C library"
    origin = page.Origin(commit(), str(datetime.date.today()), f"{machine()}; {native}", scale)
    print(f"{name}: ", end="", flush=True)
    started = time.monotonic()
    with log.open("w") as text:
        status = subprocess.run(command, stdout=text, stderr=text).returncode
    print(f"{time.monotonic() - started:.0f} s" + f"; FAILED, see {log}" * bool(status), flush=True)
    if not status:
        fresh.write_text(json.dumps(json.loads(fresh.read_text()) | {"origin": origin}))
        fresh.replace(kept / f"{name}.json")
    return not status


def results_in(kept: Path) -> dict[str, page.Result]:
    files = {name: kept / f"{name}.json" for name in page.HEADINGS}
    return {name: page.Result.read(file) for name, file in files.items() if file.exists()}


def main() -> None:
    options = parser(__doc__)
    options.add_argument(
        "--only", nargs="*", choices=page.HEADINGS, help="these sections; with none, only the page"
    )
    options.add_argument("--resume", action="store_true", help="skip sections that have a result")
    given = options.parse_args()
    is_quick = given.scale == "quick"
    kept = ROOT / ".figures" / ("quick" * is_quick)
    kept.mkdir(parents=True, exist_ok=True)
    (ROOT / ".figures/.gitignore").write_text("*\n")
    if why_missing():
        print(f"warning: the C library is left out, since {why_missing()}", file=sys.stderr)
    names = sorted(page.HEADINGS if given.only is None else given.only, key=SOAK.__eq__)
    done = results_in(kept) if given.resume else {}
    failed = [n for n in names if n not in done and not run(n, given.data, given.scale, kept)]
    if results := results_in(kept):
        speed = kept / "speed.md" if is_quick else ROOT / "docs/speed.md"
        speed.write_text(page.speed_page(results), encoding="utf-8")
        print(f"Wrote {speed}")
        if not is_quick:
            readme = ROOT / "README.md"
            text = page.with_headlines(readme.read_text(encoding="utf-8"), results)
            readme.write_text(text, encoding="utf-8")
    if failed:
        sys.exit(f"To try again: --only {' '.join(failed)}")


if __name__ == "__main__":
    main()
