"""Measures how planning's time and memory grow at ten times a usual size."""

import math
import multiprocessing
import random
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from heapq import heappop, heappush
from itertools import pairwise

import numpy as np

import shardplan as sp
from shardplan.executor.lowering.aliasing import Extent, check_aliasing

H100 = sp.Topology.preset("h100")
LAPS = 5


def boxes(count):
    """Two k-d decompositions of a cube, with a box for each rank."""
    ends = []
    for rng in map(random.Random, (0, 1)):
        heap = [(0, (0, 0, 0), (2**14,) * 3)]
        while len(heap) < count:
            depth, low, high = heappop(heap)
            dim = depth % 3
            at = low[dim] + int((high[dim] - low[dim]) * rng.uniform(0.35, 0.65))
            heappush(heap, (depth + 1, low, (*high[:dim], at, *high[dim + 1 :])))
            heappush(heap, (depth + 1, (*low[:dim], at, *low[dim + 1 :]), high))
        ends.append({rank: [box[1:]] for rank, box in enumerate(heap)})
    return lambda: sp.plan(*(sp.Layout.from_boxes((2**14,) * 3, own) for own in ends))


def ranges(count):
    """Ranges of rows, dealt to 4 ranks at random."""
    ends = []
    for rng in map(random.Random, (0, 1)):
        cuts = [0, *sorted(rng.sample(range(1, 100 * count), count - 1)), 100 * count]
        ends.append({})
        for start, stop in pairwise(cuts):
            ends[-1].setdefault(rng.randrange(4), []).append(((start, 0), (stop, 64)))
    return lambda: sp.plan(*(sp.Layout.from_boxes((100 * count, 64), own) for own in ends))


def tensors(count):
    """Experts go from 512 trainers to 16 groups of 8 servers. The plan is saved and opened."""
    trainers = sp.Layout((2048, 7168), sp.Mesh((512,)), "S(0)")
    meshes = [sp.Mesh((8,), ranks=range(512 + group, 640, 16)) for group in range(16)]
    servers = [sp.Layout((2048, 7168), mesh, "R") for mesh in meshes]
    named = {f"experts.{n}": (trainers, servers[n % 16]) for n in range(count)}
    return lambda: sp.Plan.from_json(sp.plan_many(named, "bfloat16", H100).to_json())


def views(count):
    """Columns of one buffer, checked for overlap as a Transfer's destinations are."""
    start = np.empty(1).ctypes.data
    extents = [Extent(start + 4 * column, (64,), (count,), 4) for column in range(count)]
    return lambda: check_aliasing(extents, ["view"] * count)


def measure(case, count):
    case(64)()  # loads what loads late
    call = case(count)
    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    call()
    seconds = time.process_time() - started
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


if __name__ == "__main__":
    print("| Of | n | s | At 10 n | Ratio | n log n | Rise, MiB | At 10 n |\n|-" + "|-:" * 7 + "|")
    fresh = multiprocessing.get_context("spawn")
    for case, count in ((boxes, 4096), (ranges, 14_000), (tensors, 14_000), (views, 10_000)):
        with ProcessPoolExecutor(1, fresh, max_tasks_per_child=1) as pool:
            found = list(pool.map(measure, [case] * 2 * LAPS, [count, 10 * count] * LAPS))
        (short, low), (long, high) = sorted(found[::2])[LAPS // 2], sorted(found[1::2])[LAPS // 2]
        allowed = 10 * math.log(10 * count) / math.log(count)
        times = f"{short:.2f} | {long:.2f} | {long / short:.1f} | {allowed:.1f}"
        print(f"| {case.__name__} | {count:,} | {times} | {low:.0f} | {high:.0f} |", flush=True)
