"""Predicts plans of many tensors: Muon's gather over one all-to-all, and a sweep over the floor."""

import argparse
import itertools
import math
import random
import time

import shardplan as sp

H100 = sp.Topology.preset("h100")


def llama(width, hidden, layers):
    """The matrices of a Llama's layers, with 8 KV heads of 128."""
    layer = [(width, width)] * 2 + [(1024, width)] * 2 + [(hidden, width)] * 2 + [(width, hidden)]
    return layer * layers


def owners_of(shapes, ranks):
    """Deal the matrices as `sp.owned` does: the largest first, to the least loaded rank."""
    load, owners = [0] * ranks, {}
    for number in sorted(range(len(shapes)), key=lambda n: -math.prod(shapes[n])):
        owners[number] = rank = load.index(min(load))
        load[rank] += math.prod(shapes[number])
    return [owners[number] for number in range(len(shapes))]


def on(shape, ranks, placements="R"):
    return sp.Layout(shape, sp.Mesh((len(ranks),), ranks=ranks), placements)


def gather(shapes, ranks, mesh=None, placements="S(0)", in_rank_order=False):
    mesh = sp.Mesh(mesh or (ranks,))
    pairs = list(zip(owners_of(shapes, ranks), shapes, strict=True))
    pairs = sorted(pairs) if in_rank_order else pairs
    return [(sp.Layout(shape, mesh, placements), on(shape, [rank])) for rank, shape in pairs]


def back(moves):
    return [(dst, src) for src, dst in moves]


def stages(shapes, ranks, count, src, dst):
    """Each pipeline stage sends its layers to another job's stage."""
    size, moves = ranks // count, []
    for number, shape in enumerate(shapes):
        first = number * count // len(shapes) * size
        ends = (range(at, at + size) for at in (first, ranks + first))
        moves.append(tuple(map(on, [shape] * 2, ends, (src, dst))))
    return moves


def experts(count, ranks, shape):
    """Each expert is a tensor of its own, and goes from one rank to another."""
    targets = random.Random(0).sample(range(count), count)
    return [
        (on(shape, [n * ranks // count]), on(shape, [targets[n] % ranks])) for n in range(count)
    ]


def planned(moves, **options):
    return sp.plan_many({str(n): ends for n, ends in enumerate(moves)}, "bfloat16", **options)


def muon():
    shapes, mesh = llama(8192, 28672, 80), sp.Mesh((64,))
    stacked = (64, sum(map(math.prod, shapes)) // 64)
    even = sp.plan(*(sp.Layout(stacked, mesh, t) for t in ("S(1)", "S(0)")), "bfloat16", H100)
    print("Llama-3-70B's 560 matrices, from FSDP on 64 H100s to their owners. Times are predicted.")
    print(f"One all-to-all of the same bytes takes {even.cost.seconds * 1e3:.1f} ms.\n")
    print("| Move | Memory limit | ms | Over the all-to-all | Scratch, MiB | Planning, CPU s |")
    print("|-|-|-|-|-|-|")
    moves = gather(shapes, 64)
    for name, ends, limit in (
        ("Gather", moves, None),
        ("Gather", moves, "256MiB"),
        ("Back", back(moves), None),
    ):
        started = time.process_time()
        cost = planned(ends, topology=H100, memory_limit=limit).cost
        print(
            f"| {name} | {limit or 'none'} | {cost.seconds * 1e3:.1f} "
            f"| {cost.seconds / even.cost.seconds:.2f} | {cost.scratch_bytes / 2**20:.0f} "
            f"| {time.process_time() - started:.1f} |",
            flush=True,
        )


def sweep():
    small, large = llama(4096, 14336, 8), llama(8192, 28672, 8)
    cases = {
        "Gather to owners": gather(large, 16),
        "The same, listed by owner": gather(large, 16, in_rank_order=True),
        "The same, smaller matrices": gather(small, 16, in_rank_order=True),
        "Scatter from owners": back(gather(large, 16)),
        "Gather under HSDP": gather(large, 16, (2, 8), "R,S(0)"),
        "Scatter under HSDP": back(gather(large, 16, (2, 8), "R,S(0)")),
        "Gather under FSDP and TP": gather(large, 16, (4, 4), "S(0),S(1)"),
        "Broadcast from owners": back(gather(small, 16, placements="R")),
        "Sum to owners": gather(small, 16, placements="P"),
        "Pipeline stages to another job": stages(large, 16, 4, "S(0)", "S(1)"),
        "Experts change ranks": experts(64, 16, (4096, 14336)),
        "Experts gathered on one rank": [
            (a, on(a.shape, [0])) for a, _ in experts(32, 16, (4096, 14336))
        ],
        "FSDP to TP": [(on(s, range(16), "S(0)"), on(s, range(16), "S(1)")) for s in large],
    }
    settings = list(itertools.product((H100, sp.Topology(ranks_per_node=8)), (None, "128MiB")))
    print("\nPredicted time over the floor, on 16 ranks in nodes of 8.\n")
    print("| Tensors | NCCL | NCCL, 128 MiB | Messages | Messages, 128 MiB |\n|-|-|-|-|-|")
    for name, moves in cases.items():
        plans = (planned(moves, topology=own, memory_limit=limit) for own, limit in settings)
        ratios = (f"{plan.cost.seconds / plan.floor.seconds:.2f}" for plan in plans)
        print(f"| {name} | {' | '.join(ratios)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["muon", "sweep"])
    only = parser.parse_args().only
    for table in (muon, sweep):
        if only in (None, table.__name__):
            table()
