"""Moves 256 MiB on 4 local ranks under a 16 MiB limit: peak memory, and time beside no limit."""

import argparse
import ctypes
import re
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from pairs import layouts
from timing import on_local_ranks, race, say

import shardplan as sp
from shardplan.executor import member_of

SHAPE, LIMIT = (8192, 8192), "16MiB"
CASES = [
    ((4,), ("S(0)", "S(1)")),
    ((4,), ("S(1)", "R")),
    ((4,), ("_S(0,2)", "S(0)")),
    ((4,), ("P", "S(1)")),
    ((4,), ("P", "R")),
    ((2, 2), ("S(0),S(1)", "S(1),S(0)")),
    ((2, 2), ("P,S(0)", "S(1),R")),
]


def kibibytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_rise(call):
    """The most MiB by which any rank's resident memory rises, starting with no idle scratch."""
    member_of(None).world.pools.clear()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = kibibytes("VmRSS")
    call()
    rise = torch.tensor((kibibytes("VmHWM") - before) / 1024)
    dist.all_reduce(rise, dist.ReduceOp.MAX)
    return float(rise)


def race_to_fill(dst, calls, laps):
    """Race calls that must all fill the same DTensors alike, and print their time and memory."""
    results = []
    for call in calls.values():
        for tensor in dst.values():
            tensor.to_local().zero_()
        call()
        results = results or [tensor.to_local().clone() for tensor in dst.values()]
        assert all(map(torch.equal, results, (tensor.to_local() for tensor in dst.values())))
    rises = [peak_rise(call) for call in calls.values()]
    seconds = race({label: partial(nullcontext, call) for label, call in calls.items()}, laps, 1)
    size = sum(tensor.numel() * tensor.itemsize for tensor in dst.values()) / 2**20
    say(f"| {len(dst)} tensors, {size:,.0f} MiB | ms | Times as long | Rise in memory, MiB |")
    say("|-|-:|-:|-:|")
    for (label, taken), rise in zip(seconds.items(), rises, strict=True):
        ratio = taken / next(iter(seconds.values()))
        say(f"| {label} | {taken * 1e3:.0f} | {ratio:.2f} | {rise:.1f} |")


def calls(shape, grid, pair, limit, transposed):
    src, dst = layouts(shape, grid, pair)
    shapes = (layout.local_shape(dist.get_rank()) for layout in (src, dst))
    local, out = (torch.ones(s[::-1]).t() if transposed else torch.ones(s) for s in shapes)
    plans = (sp.plan(src, dst, memory_limit=bound) for bound in (limit, None))
    return [partial(sp.execute, plan, local, out) for plan in plans]


def main(laps):
    say("| Case | Rise, MiB | Transposed tensors | With no limit | ms | With no limit | Ratio |")
    say("|-|-:|-:|-:|-:|-:|-:|")
    for grid, pair in CASES:
        for transposed in (False, True):  # loads torch's code, which would count as a rise
            calls((256, 256), grid, pair, "16KiB", transposed)[0]()
        worst = peak_rise(calls(SHAPE, grid, pair, LIMIT, True)[0])
        limited, free = calls(SHAPE, grid, pair, LIMIT, False)
        rises = f"{peak_rise(limited):.1f} | {worst:.1f} | {peak_rise(free):.0f}"
        a, b = race({call: partial(nullcontext, call) for call in (limited, free)}, laps).values()
        say(f"| `{' -> '.join(pair)}` | {rises} | {a * 1e3:.0f} | {b * 1e3:.0f} | {a / b:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--laps", type=int, default=3)
    on_local_ranks(4, main, parser.parse_args().laps)
