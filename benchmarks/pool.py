"""What a draw and a put cost with a small replay pool and with a large one."""

import statistics
import time

from common import Bench, Section, main, table

import visionmill as vm

STOPPED = 1


def seconds_a_turn(pool: vm.ReplayPool, stops: bool, turns: int) -> float:
    started = time.perf_counter()
    for turn in range(turns):
        drawn = pool.draw(8)
        # By the turn, so that both pools replace as many records.
        drawn.states[0, STOPPED] = stops and turn % 2
        pool.put(drawn, images=drawn.images, states=drawn.states)
    return (time.perf_counter() - started) / turns


def measure(bench: Bench) -> Section:
    sizes, turns = bench.size(((16, 32), 10), ((128, 2_560), 300), ((128, 12_800), 2000))
    data, recipe = vm.open(bench.coco128), vm.Recipe.named("raw", size=128)
    pools, rows = [vm.ReplayPool(data, recipe, size=size) for size in sizes], []
    for title, stops in (("All records return", False), ("One in 16 is replaced", True)):
        rounds = [[seconds_a_turn(pool, stops, turns) for pool in pools] for _ in range(5)]
        small, large = (statistics.median(each) * 1e6 for each in zip(*rounds, strict=True))
        rows.append([title, f"{small:,.0f}", f"{large:,.0f}"])
    head = ["A draw and a put of 8 records at 128 px, µs", *(f"A pool of {n:,}" for n in sizes)]
    return Section([table(head, rows)])


if __name__ == "__main__":
    main(measure)
