"""Times cold planning: beside DTensor's min-cost planner, and on up to 16,384 ranks."""

import argparse
import gc
import multiprocessing
import random
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

from pairs import layouts, random_pair

import shardplan as sp
from shardplan.executor.lowering.program import row_major
from shardplan.executor.lowering.selection import MESSAGES_ONLY
from shardplan.executor.runtime.executable import Executable
from shardplan.planner.problem import checked_problem

SHAPE = (16384, 16384, 16384)
RACES = {(2, 2, 2): 101, (2, 4, 4, 8): 41, (4, 8, 8, 8, 8): 11}
AT_SCALE = {
    "all-to-all": (lambda n: (n,), "S(0)", "S(1)", "time"),
    "all-to-all, fewest bytes": (lambda n: (n,), "S(0)", "S(1)", "bytes"),
    "all-gather": (lambda n: (n,), "S(0)", "R", "time"),
    "all-reduce": (lambda n: (n,), "P", "R", "time"),
    "transpose": (lambda n: (n // 8, 8), "S(0),S(1)", "S(1),S(0)", "time"),
    "FSDP over TP": (lambda n: (n // 8, 8), "_S(0,8),S(0)", "R,S(0)", "time"),
}
TOPOLOGIES = {"one node": None, "h100": sp.Topology.preset("h100")}


def timed(function, *arguments):
    started = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - started, result


def plan_cold(shape, grid, pair, topology, objective="time"):
    sp.clear_caches()
    return timed(
        lambda: sp.plan(*layouts(shape, grid, pair), topology=topology, objective=objective)
    )


def race():
    from shardplan.pytorch.dtensor.dtensor_plans import specs_of
    from shardplan.pytorch.private.dtensor import transforms

    gc.freeze()  # neither side should pay for walking torch's own objects
    print("| Mesh | Topology | shardplan, ms | DTensor min-cost, ms | Speed-up |\n|-|-|-:|-:|-:|")
    for grid, count in RACES.items():
        for name, topology in TOPOLOGIES.items():
            if topology and len(grid) == 3:
                continue  # 8 ranks are one node anyway
            rng, ours, theirs = random.Random(0), [], []
            for _ in range(count):
                pair = random_pair(rng, SHAPE, grid)
                ours.append(plan_cold(SHAPE, grid, pair, topology)[0])
                problem = checked_problem(
                    *layouts(SHAPE, grid, pair), "float32", topology, "time", None
                )
                with specs_of(problem) as specs:
                    theirs.append(timed(transforms, *specs, True)[0])
            a, b = statistics.median(ours) * 1e3, statistics.median(theirs) * 1e3
            print(f"| {'x'.join(map(str, grid))} | {name} | {a:.1f} | {b:.0f} | {b / a:.1f} |")


def at_scale(case, topology):
    """Runs in a process of its own, so that the peak memory is its own."""
    grid, *pair, objective = AT_SCALE[case]
    plan_cold((64, 64), grid(8), pair, topology)
    small, _ = plan_cold((16000, 16000), grid(1600), pair, topology, objective)
    tenfold, _ = plan_cold((16000, 16000), grid(16000), pair, topology, objective)
    seconds, plan = plan_cold((16384, 16384), grid(16384), pair, topology, objective)

    def lower():
        executable = Executable(plan)
        return executable.program(
            5, tuple(map(row_major, sum(executable.shards(5), ()))), MESSAGES_ONLY
        )

    lowering, _ = timed(lower)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return f"{seconds:.2f} | {lowering:.2f} | {peak:.0f} | {tenfold / small:.1f}"


def scale():
    print("| 16,384 ranks | Topology | Plan, s | Lower, s | Peak, MiB | 16,000 / 1,600 ranks |")
    print("|-|-|-:|-:|-:|-:|")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for case in AT_SCALE:
            for name, topology in TOPOLOGIES.items():
                print(f"| {case} | {name} | {pool.submit(at_scale, case, topology).result()} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["scale", "race"])
    only = parser.parse_args().only
    for part in (scale, race):
        if only in (None, part.__name__):
            part()
            print()
