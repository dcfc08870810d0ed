"""What a draw and a put cost with a replay pool of 128 records and of 12,800."""

import statistics
import time

import common

import visionmill as vm

STOPPED = 1


def seconds_a_turn(pool: vm.ReplayPool, stops: bool, turns: int = 2000) -> float:
    started = time.perf_counter()
    for turn in range(turns):
        drawn = pool.draw(8)
        # By the turn, so that both pools replace as many records.
        drawn.states[0, STOPPED] = stops and turn % 2
        pool.put(drawn, images=drawn.images, states=drawn.states)
    return (time.perf_counter() - started) / turns


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--size", type=int, default=128, help="12,800 at 512 px take 40 GB")
    given = options.parse_args()
    data, recipe = vm.open(given.coco128), vm.Recipe.named("raw", size=given.size)
    pools = [vm.ReplayPool(data, recipe, size) for size in (128, 12_800)]
    print(common.machine())
    for title, stops in (("all return", False), ("one in 16 stops and is replaced", True)):
        rounds = [[seconds_a_turn(pool, stops) for pool in pools] for _ in range(5)]
        small, large = (statistics.median(each) * 1e6 for each in zip(*rounds, strict=True))
        print(f"{title}: {small:.0f} and {large:.0f} us for 8 records, {large / small:.2f}x")


if __name__ == "__main__":
    main()
