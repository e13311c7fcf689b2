"""Calibrates the rig, then holds predictions and choices against the clock. Needs root."""

import argparse
import statistics
import sys
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from rig import INTERFACE, rig
from timing import race, say

import shardplan as sp
from shardplan.planner.baselines import plan_baselines, plan_in_one_round
from shardplan.planner.problem import checked_problem
from shardplan.planner.routes import RouteSearch
from shardplan.pytorch.dtensor.dtensor_plans import dtensor_plans

MESHES = {
    "4": sp.Mesh((4,)),
    "2x2": sp.Mesh((2, 2)),
    "crossed 2x2": sp.Mesh((2, 2), ranks=[0, 2, 1, 3]),
    "shuffled 4": sp.Mesh((4,), ranks=[0, 2, 3, 1]),
    "host 0": sp.Mesh((2,)),
    "host 1": sp.Mesh((2,), ranks=[2, 3]),
    "rank 0": sp.Mesh((1,)),
    "ranks 1-3": sp.Mesh((3,), ranks=[1, 2, 3]),
}
MIB8, MIB12, MIB16, MIB32 = (2048, 1024), (1537, 2049), (2048, 2048), (4096, 2048)
CROSS_ONCE = (MIB16, "S(0)", "host 0", "R", "host 1")
PROBLEMS = [
    CROSS_ONCE,
    (MIB8, "S(0)", "4", "R", "4"),
    (MIB16, "S(0)", "4", "S(1)", "4"),
    (MIB8, "P", "4", "R", "4"),
    (MIB8, "P", "4", "S(1)", "4"),
    (MIB16, "_S(0,2)", "4", "S(0)", "4"),
    (MIB12, "C(0,16)", "4", "R", "4"),
    (MIB12, "S(1)", "4", "Z(0)", "4"),
    (MIB16, "S(0),S(1)", "2x2", "S(1),S(0)", "2x2"),
    (MIB8, "S(0),R", "2x2", "R,S(0)", "2x2"),
    (MIB8, "S(0),R", "2x2", "R,R", "2x2"),
    (MIB12, "P,S(0)", "2x2", "S(0),R", "2x2"),
    (MIB8, "S(0),P", "2x2", "R,S(1)", "2x2"),
    (MIB8, "P,R", "2x2", "R,R", "2x2"),
    (MIB16, "_S(0,2),S(0)", "2x2", "R,S(0)", "2x2"),
    (MIB32, "R,S(0)", "2x2", "S(1),R", "2x2"),
    (MIB8, "P,P", "crossed 2x2", "S(0),R", "crossed 2x2"),
    (MIB12, "S(0)", "shuffled 4", "R", "shuffled 4"),
    (MIB8, "R", "rank 0", "R", "4"),
    (MIB8, "P", "4", "R", "rank 0"),
    (MIB12, "P", "host 0", "S(1)", "host 1"),
    (MIB12, "S(1)", "ranks 1-3", "S(0),R", "2x2"),
]


def problem_of(case, topology):
    shape, src, src_mesh, dst, dst_mesh = case
    ends = sp.Layout(shape, MESHES[src_mesh], src), sp.Layout(shape, MESHES[dst_mesh], dst)
    return checked_problem(*ends, "float32", topology, "time", None)


def candidates(problem):
    """The chosen plan, the baselines, and the other routes that the optimizer priced."""
    search = RouteSearch(problem)
    search.run()
    plans = {"chosen": sp.plan(problem.source, problem.target, topology=problem.topology)}
    plans |= plan_baselines(problem) | dtensor_plans(problem)
    routes = sorted(search.routes, key=lambda edges: search.graph.weight(*edges))
    for number, route in enumerate(routes[:3], 1):
        plans[f"route {number}, in one round"] = plan_in_one_round(search.graph, route)
    unique = {}
    for name, plan in plans.items():
        if plan:
            unique.setdefault(plan.steps, (name, plan))
    return dict(unique.values())


def runner(plan):
    shapes = (
        end.layout.local_shape(dist.get_rank())
        for end in (plan.tensors[0].source, plan.tensors[0].target)
    )
    local, out = (None if shape is None else torch.ones(shape) for shape in shapes)
    return partial(sp.execute, plan, local, out)


def timed(plans, laps):
    runners = {name: partial(nullcontext, runner(plan)) for name, plan in plans.items()}
    return race(runners, laps, calls=2)


def sent_by_hosts(call):
    def counter():
        dist.barrier()
        return int(Path(f"/sys/class/net/{INTERFACE}/statistics/tx_bytes").read_text())

    before = counter()
    dist.barrier()
    call()
    sent = torch.tensor((counter() - before) * (dist.get_rank() % 2 == 0))
    dist.all_reduce(sent)
    return int(sent)


def cross_once(topology, laps):
    problem = problem_of(CROSS_ONCE, topology)
    plans = {
        "chosen": candidates(problem)["chosen"],
        "direct": plan_baselines(problem)["direct exchange"],
    }
    seconds = timed(plans, laps)
    say("| `S(0)` on host 0 to `R` on host 1 | Predicted bytes | veth bytes | ms |\n|-|-:|-:|-:|")
    for name, plan in plans.items():
        counted, predicted = sent_by_hosts(runner(plan)), plan.cost.inter_node_bytes
        say(f"| {name} | {predicted:,} | {counted:,} | {seconds[name] * 1e3:.0f} |")
    say(f"\nThe chosen plan is {seconds['direct'] / seconds['chosen']:.2f} times as fast.\n")


def hold_to_the_clock(topology, laps):
    say("| Problem | Predicted, ms | Measured, ms | Plans | Chosen / fastest |\n|-|-:|-:|-:|-:|")
    errors, regrets = [], []
    for case in PROBLEMS:
        plans = candidates(problem_of(case, topology))
        seconds = timed(plans, laps)
        predicted, measured = plans["chosen"].cost.seconds, seconds["chosen"]
        errors.append(abs(predicted - measured) / measured)
        regrets.append(measured / min(seconds.values()))
        label = "`{1}` on {2} to `{3}` on {4}".format(*case)
        figures = f"{predicted * 1e3:.0f} | {measured * 1e3:.0f} | {len(plans)} | {regrets[-1]:.2f}"
        say(f"| {label} | {figures} |")
    say(f"\nMedian error {statistics.median(errors):.1%}, worst {max(errors):.0%}.")
    say(f"Within 10% of the fastest: {sum(r <= 1.1 for r in regrets)} of {len(regrets)}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--laps", type=int, default=2)
    parser.add_argument("--as-rank", metavar="TOPOLOGY", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_rank:
        dist.init_process_group("gloo")
        for part in (cross_once, hold_to_the_clock):
            part(sp.Topology.load(arguments.as_rank), arguments.laps)
        dist.destroy_process_group()
    else:
        with rig() as hosts, tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "rig.toml")
            sys.exit(
                hosts.run([sys.executable, "-m", "shardplan", "calibrate", "-o", file])
                or hosts.run(
                    [sys.executable, __file__, "--laps", arguments.laps, "--as-rank", file]
                )
            )
