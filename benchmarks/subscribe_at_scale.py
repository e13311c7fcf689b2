"""Times one subscribing rank's planning and lowering, for Kimi-K2's experts on 4,096 trainers.

The control port is real, and offers tensors that exist nowhere. The rank's shards are
memory that is never touched. Nothing is read.
"""

import multiprocessing
import resource
import time

import torch

import shardplan as sp
from shardplan.transfer.publishing.connection import Address
from shardplan.transfer.publishing.control import ControlServer
from shardplan.transfer.publishing.messages import Offer, TensorGroup

TRAINERS, LAYERS, EXPERTS, SERVERS = 4096, 61, 384, 32
SHAPES = {"gate": (2048, 7168), "up": (2048, 7168), "down": (7168, 2048)}
CASES = {
    "FSDP over all 4,096, to whole experts": (1, False),
    "64 groups of experts, FSDP over 64 in each, to whole experts": (64, False),
    "The same, to a 16th of every expert": (64, True),
}


def tensors():
    """Yield each tensor's name, expert, shape, dtype, and the dim that a server splits."""
    for layer in range(LAYERS):
        for expert in range(EXPERTS):
            for part, shape in SHAPES.items():
                name, dim = f"layers.{layer}.experts.{expert}.{part}.weight", int(part == "down")
                yield name, expert, shape, "float8_e4m3fn", dim
                yield f"{name}_scale_inv", expert, tuple(n // 128 for n in shape), "float32", dim


def offer(groups):
    names, width = {}, TRAINERS // groups
    for place, (name, expert, shape, dtype, _) in enumerate(tensors()):
        names.setdefault((expert * groups // EXPERTS, shape, dtype), {})[name] = place
    alike = []
    for (group, shape, dtype), own in names.items():
        mesh = sp.Mesh((width,), ranks=range(group * width, (group + 1) * width))
        layout, places = sp.Layout(shape, mesh, "S(0)"), tuple(own.values())
        alike.append(TensorGroup(layout=layout, dtype=dtype, names=tuple(own), positions=places))
    return Offer(
        ranks=TRAINERS, transport="nixl", is_zero_copy=False, tensors=tuple(alike), ties=()
    )


def subscribe(address, is_split):
    dst, layouts, alone = {}, {}, sp.Mesh((1,))
    for name, expert, shape, dtype, dim in tensors():
        if is_split or expert < EXPERTS // SERVERS:
            if shape not in layouts:
                upper = [n // 16 if is_split and d == dim else n for d, n in enumerate(shape)]
                box = {0: [((0, 0), tuple(upper))]}
                whole = sp.Layout(shape, alone, "R")
                layouts[shape] = (
                    sp.Layout.from_boxes(shape, box, strict=False) if is_split else whole
                )
            shard = torch.empty(layouts[shape].local_shape(0), dtype=getattr(torch, dtype))
            dst[name] = shard, layouts[shape]
    started = time.perf_counter()
    with sp.Subscriber(dst, address, strict=False) as subscriber:
        seconds, report = time.perf_counter() - started, subscriber.report()
    assert "No publisher" not in report
    return len(dst), seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


if __name__ == "__main__":
    print("| 140,544 tensors | On this rank | Seconds | Peak, MiB |\n|-|-:|-:|-:|")
    for label, (groups, is_split) in CASES.items():
        server = ControlServer(Address("127.0.0.1", 0), b"", 60, offer(groups))
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            count, seconds, peak = pool.apply(subscribe, (str(server.address), is_split))
        server.close()
        print(f"| {label} | {count:,} | {seconds:.1f} | {peak:.0f} |", flush=True)
