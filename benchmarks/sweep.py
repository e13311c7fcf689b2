"""Prices 1 GiB moves on the H100 preset against every baseline and the floor. Nothing runs."""

import argparse
import math
import random
from collections import defaultdict
from statistics import fmean, geometric_mean

from pairs import layouts, random_pair

import shardplan as sp
from shardplan.planner.baselines import plan_baselines
from shardplan.planner.cost.plans import PricedPlan
from shardplan.planner.problem import checked_problem
from shardplan.pytorch.dtensor.dtensor_plans import dtensor_plans

GRIDS = [
    *[(16,), (2, 8), (4, 4), (32,), (4, 8), (8, 4), (2, 2, 8), (64,), (8, 8), (4, 2, 8)],
    *[(128,), (16, 8), (4, 4, 8), (256,), (32, 8), (16, 16), (512,), (64, 8), (8, 8, 8)],
]
SHAPES = [(16384, 16384), (512, 1024, 512)]
DTENSOR = ("DTensor, default", "DTensor, min-cost")


def kind_of(pair, plan):
    before, after = (text.split(",") for text in pair)
    if not plan.floor.total_bytes:
        return "local"
    axes = "one axis" if sum(a != b for a, b in zip(before, after, strict=True)) == 1 else "several"
    if "P" in before:
        return f"{axes}, sum"
    return f"{axes}, gather" if after.count("R") > before.count("R") else f"{axes}, regroup"


def main(pairs, seed, verbose):
    rng, topology = random.Random(seed), sp.Topology.preset("h100")
    over_floor, gains, by_kind = defaultdict(list), defaultdict(list), defaultdict(list)
    for number in range(pairs):
        grid, shape = GRIDS[number % len(GRIDS)], rng.choice(SHAPES)
        pair = random_pair(rng, shape, grid)
        problem = checked_problem(*layouts(shape, grid, pair), "float32", topology, "time", None)
        plan = sp.plan(problem.source, problem.target, topology=topology)
        for name, other in (plan_baselines(problem) | dtensor_plans(problem)).items():
            gains[name].append(other.cost.seconds / plan.cost.seconds)
        for kind in ("all", kind_of(pair, plan)):
            by_kind[kind].append([gains[name][-1] for name in DTENSOR])
        if not plan.floor.seconds:
            continue
        latency, messages, intra, inter, _ = PricedPlan(plan).estimate.parts
        times = plan.cost.seconds, intra + inter + latency + messages, intra + inter
        ratios = [seconds / plan.floor.seconds for seconds in times]
        source = "partial source" if "P" in pair[0] else "reduced source"
        for name in ("all", f"{math.prod(grid)} ranks", source):
            over_floor[name].append(ratios)
        if verbose:
            steps = [f"{step.kind} {step.moves[0].output.layout}" for step in plan.steps]
            least = min(gains, key=lambda name: gains[name][-1])
            print(f"{ratios[0]:.2f}", shape, grid, pair, steps, least, f"{gains[least][-1]:.3f}")

    print("| Baseline | Its predicted time / ours, geometric mean | Least | Most |\n|-|-:|-:|-:|")
    for name, some in gains.items():
        print(f"| {name} | {geometric_mean(some):.2f} | {min(some):.2f} | {max(some):.0f} |")
    print("\n| Move | Pairs | Default planner | 1.5x or more | Min-cost planner | 1.5x or more |")
    print("|-|-:|-:|-:|-:|-:|")
    for kind, some in sorted(by_kind.items()):
        cells = (
            f"{geometric_mean(column):.2f} | {fmean(gain >= 1.5 for gain in column):.0%}"
            for column in zip(*some, strict=True)
        )
        print(f"| {kind} | {len(some)} | {' | '.join(cells)} |")
    print("\n| Pairs | Predicted / floor | Worst | Without copies | Without latency either |")
    print("|-|-:|-:|-:|-:|")
    for name, some in sorted(over_floor.items(), key=lambda item: (len(item[0]), item[0])):
        columns = list(zip(*some, strict=True))
        whole, *less = (f"{geometric_mean(column):.2f}" for column in columns)
        print(f"| {name} | {whole} | {max(columns[0]):.1f} | {' | '.join(less)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=380)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true")
    main(**vars(parser.parse_args()))
