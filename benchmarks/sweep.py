"""Prices 1 GiB moves on the H100 preset against every baseline and the floor. Nothing runs."""

import argparse
import math
import random
import statistics

from pairs import layouts, random_pair

import shardplan as sp
from shardplan.interop.dtensor_plans import dtensor_plans
from shardplan.planner.baselines import plan_baselines
from shardplan.planner.cost.plans import PricedPlan
from shardplan.planner.problem import checked_problem

GRIDS = [
    *[(16,), (2, 8), (4, 4), (32,), (4, 8), (8, 4), (2, 2, 8), (64,), (8, 8), (4, 2, 8)],
    *[(128,), (16, 8), (4, 4, 8), (256,), (32, 8), (16, 16), (512,), (64, 8), (8, 8, 8)],
]
SHAPES = [(16384, 16384), (512, 1024, 512)]


def main(pairs, seed, verbose):
    rng, topology = random.Random(seed), sp.Topology.preset("h100")
    ratios, gains, losses, local = {}, {}, 0, 0
    for number in range(pairs):
        grid, shape = GRIDS[number % len(GRIDS)], rng.choice(SHAPES)
        pair = random_pair(rng, shape, grid)
        problem = checked_problem(*layouts(shape, grid, pair), "float32", topology, "time", None)
        plan = sp.plan(problem.source, problem.target, topology=topology)
        for name, other in (plan_baselines(problem) | dtensor_plans(problem)).items():
            gains.setdefault(name, []).append(other.cost.seconds / plan.cost.seconds)
            if gains[name][-1] < 1 - 1e-9:
                losses += 1
                print(f"{name} wins by {1 / gains[name][-1]:.3f}: {shape} {grid} {pair}")
        if not plan.floor.seconds:
            local += 1
            continue
        ratio = plan.cost.seconds / plan.floor.seconds
        parts = PricedPlan(plan).estimate.parts
        wire = parts[2:4].sum() / plan.floor.seconds  # intra and inter
        for name in (
            "all",
            f"{math.prod(grid)} ranks",
            "pending source" if "P" in pair[0] else "final source",
        ):
            ratios.setdefault(name, []).append((ratio, wire))
        if verbose:
            steps = [f"{step.kind} {step.moves[0].output.layout}" for step in plan.steps]
            print(f"{ratio:.2f}", grid, pair, steps, plan.steps[0].rounds, plan.cost.bottleneck)

    print(f"{pairs} pairs, {local} of them local. A baseline is priced lower {losses} times.\n")
    print("| Pairs | Predicted / floor, geometric mean | Worst | Time on the wire / floor |")
    print("|-|-:|-:|-:|")
    for name, some in sorted(ratios.items(), key=lambda item: (len(item[0]), item[0])):
        whole, wire = zip(*some, strict=True)
        means = [f"{statistics.geometric_mean(column):.2f}" for column in (whole, wire)]
        print(f"| {name} | {means[0]} | {max(whole):.1f} | {means[1]} |")
    print("\n| Baseline | Its predicted time / ours, geometric mean | Most |\n|-|-:|-:|")
    for name, some in gains.items():
        print(f"| {name} | {statistics.geometric_mean(some):.2f} | {max(some):.0f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=380)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true")
    main(**vars(parser.parse_args()))
