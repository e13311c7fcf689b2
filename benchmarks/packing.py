"""Times the executor's packing and unpacking beside a plain copy of the same bytes."""

import argparse
import statistics
import time

import torch

import shardplan as sp
from shardplan.executor.arrays.torch import TORCH
from shardplan.executor.lowering.program import Copies, row_major
from shardplan.executor.lowering.selection import MESSAGES_ONLY
from shardplan.executor.runtime.executable import Executable
from shardplan.executor.runtime.interpreter import Pool, Routine
from shardplan.executor.transports.transport import Transport

RANKS = 8
CASES = [("S(0)", "S(1)"), ("S(1)", "S(0)"), ("C(0,4)", "C(1,64)"), ("_S(1,64)", "_S(0,64)")]
SIDES = {"cuda": (8192, 16384), "sim": (1024,)}


class Silent(Transport):
    """Moves nothing."""

    library = TORCH

    def post(self, group, messages, tag=0):
        return lambda: None


def seconds(call, device):
    times = []
    for _ in range(7):
        torch.get_device_module(device).synchronize()
        started = time.perf_counter()
        for _ in range(5):
            call()
        torch.get_device_module(device).synchronize()
        times.append((time.perf_counter() - started) / 5)
    return statistics.median(times[1:])


def race_case(pair, side, device):
    src, dst = (sp.Layout((side, 2 * side), sp.Mesh((RANKS,)), text) for text in pair)
    shards = [torch.ones(end.local_shape(1), device=device) for end in (src, dst)]
    strides = tuple(row_major(tuple(shard.shape)) for shard in shards)
    program = Executable(sp.plan(src, dst, objective="bytes")).program(1, strides, MESSAGES_ONLY)
    work = (i for phase in program.phases for i in (*phase.before, *phase.during, *phase.after))
    elements = sum(view.size for i in work if isinstance(i, Copies) for view in i.targets)
    source, target = torch.ones(2, elements, device=device)
    routine = Routine(program, TORCH, Silent(None), None)
    scratch = Pool(TORCH, device).take(program.scratch_bytes)
    ours = seconds(lambda: list(routine.run(shards, scratch)), device)
    return 4 * elements, ours, seconds(lambda: target.copy_(source), device)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    name = parser.parse_args().device
    if name == "sim":
        import simulated

        simulated.install()
    device = torch.device(name)
    torch.set_num_threads(1)
    print(f"| On {device} | Copied, MiB | ms | Plain copy, ms | Ratio |\n|-|-:|-:|-:|-:|")
    for side in SIDES.get(device.type, (8192,)):
        for pair in CASES:
            size, ours, plain = race_case(pair, side, device)
            figures = f"{ours * 1e3:.3g} | {plain * 1e3:.3g} | {ours / plain:.2f}"
            print(f"| `{' -> '.join(pair)}` | {size / 2**20:.0f} | {figures} |")
