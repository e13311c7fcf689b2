"""Fits the presets to half of NCCL's published times, and holds their prices against the rest."""

import csv
import math
import statistics
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import shardplan as sp
from shardplan.planner import TIMED_KINDS, Timing, fit_nccl

TIMES = Path(__file__).parents[1] / "tests" / "cases" / "nccl.csv"
SYSTEMS = ("a100", "h100", "h200", "b200", "gb200")
PLACEMENTS = {
    "all_gather": ("S(0)", "R"),
    "reduce_scatter": ("P", "S(0)"),
    "all_reduce": ("P", "R"),
    "all_to_all": ("S(0)", "S(1)"),
}
# The fit starts from NCCL's own tuning of its LL protocol, and from round guesses for the rest.
START = {
    "launch": 6.6e-6,
    "intra_hop": 6e-7,
    "inter_hop": 2.7e-6,
    "message_launch": 5e-6,
    "intra_ramp": 5e-6,
    "inter_ramp": 5e-6,
}
# For these, only NVLink's nominal bandwidth is published.
NOMINAL_NVLINK = {"b200": 9e11, "gb200": 9e11}


class Row(NamedTuple):
    system: str
    origin: str
    timing: Timing

    @property
    def is_held_out(self):
        """Split the rows as a checkerboard over kinds, sizes, nodes and ranks on a node."""
        kind, size, nodes, ranks_per_node, *_ = self.timing
        steps = math.log2(size) / 2 + math.log2(nodes * ranks_per_node)
        return (TIMED_KINDS.index(kind) + round(steps)) % 2 == 1

    @property
    def is_beyond_the_nic(self):
        """Tell whether it is one of the modelled all_reduces that outrun their one 50 GB/s NIC."""
        kind, size, nodes, ranks_per_node, *_ = self.timing
        return (kind, nodes, ranks_per_node) == ("all_reduce", 2, 1) and size >= 2**22


def read_rows():
    rows = []
    for line in csv.DictReader(TIMES.read_text().splitlines()):
        size, nodes, near = (int(line[name]) for name in ("bytes", "nodes", "ranks_per_node"))
        seconds, groups = float(line["microseconds"]) / 1e6, 8 if near == 1 else 1
        timing = Timing(line["kind"], size, nodes, near, seconds, groups)
        rows.append(Row(line["system"], line["origin"], timing))
    return rows


def fit_system(system, rows):
    """Fit a preset to its rows that are not held out."""
    start, links = sp.Topology.preset(system), []
    start = replace(start, nccl=replace(start.nccl, **START))
    if system in NOMINAL_NVLINK:
        start = replace(start, intra=replace(start.intra, bandwidth=NOMINAL_NVLINK[system]))
        links = ["intra.bandwidth"]
    usable = [row for row in rows if row.system == system and not row.is_beyond_the_nic]
    return fit_nccl([row.timing for row in usable if not row.is_held_out], start, links)


def price(timing, topology, square=False):
    """Return the predicted seconds of the plain collective, from the layouts that call for it.

    An all_to_all of a `square` matrix must pack its pieces. With a row for each rank it need not.
    """
    ranks, elements = timing.nodes * timing.ranks_per_node, timing.size // 2
    if timing.kind == "all_to_all":
        elements *= ranks
    rows = 2 ** (int(math.log2(elements)) // 2) if square else ranks
    src, dst = PLACEMENTS[timing.kind]
    mesh = sp.Mesh((ranks,))
    if timing.groups > 1:
        mesh, src, dst = sp.Mesh((ranks, timing.groups)), f"{src},S(2)", f"{dst},S(2)"
    shape = (rows, elements // rows, timing.groups)
    layouts = (sp.Layout(shape, mesh, placements) for placements in (src, dst))
    plan = sp.plan(*layouts, "float16", topology=topology)
    return sp.study.compare(plan).routes["one axis at a time"].cost.seconds


def ratios(rows, square=False):
    """Return each row's price on its preset, over NCCL's time."""
    return {
        row: price(row.timing, sp.Topology.preset(row.system), square) / row.timing.seconds
        for row in rows
    }


def median_error(found):
    return statistics.median(abs(ratio - 1) for ratio in found)


def print_line(name, found):
    held_out = [ratio for row, ratio in found.items() if row.is_held_out]
    print(
        f"| {name} | {len(held_out)} of {len(found)} | {median_error(held_out):.1%} "
        f"| {min(held_out):.2f} to {max(held_out):.2f} "
        f"| {min(found.values()):.2f} to {max(found.values()):.2f} |"
    )


def main():
    rows = read_rows()
    for system in SYSTEMS:
        fit = fit_system(system, rows)
        figures = (f"{name} = {attrgetter(name)(fit.topology):.3g}" for name in fit.fitted)
        print(f"{system}: {', '.join(figures)}; median error {fit.median_error:.1%} as fitted")
    plain = ratios(row for row in rows if not row.is_beyond_the_nic)
    packed = ratios((row for row in plain if row.timing.kind == "all_to_all"), square=True)

    print("\n| Rows | Held out | Median error, held out | Price / time, held out | On all rows |")
    print("|-|-:|-:|-|-|")
    for system in SYSTEMS:
        own = [row for row in plain if (row.system, row.origin) == (system, "measured")]
        print_line(f"`{system}`, measured", {row: plain[row] for row in own})
    for origin in ("measured", "modelled"):
        own = [row for row in plain if row.origin == origin]
        print_line(f"All {origin}", {row: plain[row] for row in own})
        own = [row for row in own if row in packed]
        print_line(f"all_to_all, {origin}, no packing", {row: plain[row] for row in own})
        print_line(f"all_to_all, {origin}, square matrix", {row: packed[row] for row in own})
    beyond = ratios(row for row in rows if row.is_beyond_the_nic)
    print_line("Modelled all_reduce that outruns its NIC, not fitted", beyond)


if __name__ == "__main__":
    main()
