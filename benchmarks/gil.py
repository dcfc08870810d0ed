"""How long a sample holds the GIL, and the cap on threads that follows.

A small library, compiled here and preloaded, reads a thread's CPU clock whenever it takes or drops
the GIL. So every thread counts, the consumer too, and so does C code that keeps the GIL. The clock's
own cost is measured and taken off. It needs Linux, a C compiler and a CPython with a GIL.
"""

import ctypes
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import machine, parser

BATCH = 16
ROWS = [
    ("`detect`, cached", "visionmill", "detect", True),
    ("`classify`, cached", "visionmill", "classify", True),
    ("`yolo` with mosaic, cached", "visionmill", "yolo", True),
    ("`detect` from JPEG", "visionmill", "detect", False),
    ("Albumentations `detect`, cached, without collating", "albumentations", "detect", True),
    ("Albumentations `classify`, cached, without collating", "albumentations", "classify", True),
]

# CPython signals one condition variable when it has taken the GIL, and another when it drops it.
METER = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <time.h>

long long held_ns, holds;
void *on_take, *on_drop;
static __thread void *last;
static __thread long long since;

static long long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

void *last_signalled(void) { return last; }

double clock_ns(void) {
    long long start = now();
    for (int i = 0; i < 9999; i++) now();
    return (now() - start) / 1e4;
}

int pthread_cond_signal(pthread_cond_t *condition) {
    static int (*real)(pthread_cond_t *);
    if (!real) real = dlsym(RTLD_NEXT, "pthread_cond_signal");
    last = condition;
    if (condition == on_take) since = now();
    else if (condition == on_drop && since) held_ns += now() - since, holds++;
    return real(condition);
}
"""


class Meter:
    def __init__(self, library: str) -> None:
        dropping, keeping = ctypes.CDLL(library), ctypes.PyDLL(library)
        for name, way in (("on_drop", dropping), ("on_take", keeping)):
            way.last_signalled.restype = ctypes.c_void_p
            ctypes.c_void_p.in_dll(dropping, name).value = way.last_signalled()
        dropping.clock_ns.restype = ctypes.c_double
        self._library, self._clock_ns = dropping, min(dropping.clock_ns() for _ in range(5))
        self._check()

    def read(self) -> tuple[float, int, float]:
        """So far: seconds with the GIL, the times that it was taken, and all CPU seconds."""
        time.sleep(0)  # ends this thread's hold, so that it is counted
        held, holds = (
            ctypes.c_longlong.in_dll(self._library, n).value for n in ("held_ns", "holds")
        )
        clock = holds * self._clock_ns / 1e9
        return held / 1e9 - clock, holds, time.process_time() - 2 * clock

    def _check(self) -> None:
        """Python's own work must count in full, and a call that drops the GIL not at all."""
        for work, due in ((lambda: sum(range(10**6)), 1), (self._library.clock_ns, 0)):
            before, started = self.read()[0], time.thread_time()
            work()
            share = (self.read()[0] - before) / (time.thread_time() - started)
            if abs(share - due) > 0.1:
                raise RuntimeError("the meter cannot see this Python's GIL")


def our_epochs(source: Path, recipe: str, cached: bool, workers: int):
    """Yields the number of samples after each epoch."""
    import visionmill as vm

    data = vm.open(source)
    if recipe == "classify":  # no boxes: as a folder for each class
        for number, file in enumerate(sorted(source.glob("images/train2017/*.jpg"))):
            Path(f"classes/{number % 10}").mkdir(parents=True, exist_ok=True)
            copy = Path(f"classes/{number % 10}/{file.name}")
            copy.write_bytes(file.read_bytes())
            os.utime(copy, (0, 0))  # a file that was just written is not cached
        data = vm.open("classes")
    with vm.Loader(
        data, recipe, BATCH, workers=workers, cache="memory" if cached else None
    ) as feed:
        while True:
            yield sum(len(batch.boxes) for batch in feed)
            if cached and feed.epoch > 2 and feed.stats(reset=True).decoded:
                raise RuntimeError("pictures were decoded again")
            feed.stats(reset=True)


def peer_epochs(source: Path, recipe: str, cached: bool, workers: int):
    from concurrent.futures import ThreadPoolExecutor

    import feed_peers

    data = feed_peers.Pictures(source, feed_peers.TRANSFORMS["albumentations", recipe](), cached)

    def make(first: int) -> int:
        return len([data[at] for at in range(first, min(first + BATCH, len(data.files)))])

    with ThreadPoolExecutor(workers) as pool:
        while True:
            yield sum(pool.map(make, range(0, len(data.files), BATCH)))


def measure(meter: Meter, epochs, seconds: float) -> list[float]:
    """Medians over the epochs of what `Meter.read` gives, for one sample."""
    for _ in itertools.islice(epochs, 2):
        pass
    found, before, end = [], meter.read(), time.perf_counter() + seconds
    while len(found) < 3 or time.perf_counter() < end:
        count, after = next(epochs), meter.read()
        found.append([(new - old) / count for old, new in zip(before, after, strict=True)])
        before = after
    epochs.close()
    return [statistics.median(column) for column in zip(*found, strict=True)]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--seconds", type=float, default=3.0, help="for each row")
    arguments.add_argument("--workers", type=int, default=2)
    arguments.add_argument("--rows", default="", help="only the rows whose title has this text")
    options = arguments.parse_args()
    if not (library := os.environ.get("GIL_METER")):
        with tempfile.TemporaryDirectory() as folder:
            library = f"{folder}/meter.so"
            compiler = ["cc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", library, "-ldl"]
            subprocess.run(compiler, input=METER, text=True, check=True)
            metered = os.environ | {"GIL_METER": library, "LD_PRELOAD": library}
            sys.exit(subprocess.run([sys.executable, *sys.argv], env=metered).returncode)
    import cv2

    cv2.setNumThreads(0)
    meter, source = Meter(library), options.coco128.resolve()
    os.chdir(Path(library).parent)
    print(f"{machine()}; coco128, {options.workers} threads, batches of {BATCH}\n")
    print("| For one sample | µs with the GIL | Times taken | µs of CPU | Cap, samples a second |")
    print("|---|--:|--:|--:|--:|")
    for title, who, recipe, cached in ROWS:
        if options.rows in title:
            epochs = our_epochs if who == "visionmill" else peer_epochs
            feed = epochs(source, recipe, cached, options.workers)
            held, holds, cpu = measure(meter, feed, options.seconds)
            cells = f"**{held * 1e6:,.0f}** | {holds:.1f} | {cpu * 1e6:,.0f} | {round(1 / held, -2):,.0f}"
            print(f"| {title} | {cells} |", flush=True)
    print("\nThe cap is 1 over the time with the GIL. Passing the GIL between threads lowers it.")


if __name__ == "__main__":
    main()
