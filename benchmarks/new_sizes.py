"""Times moves whose uneven sizes are new at every call, on 2 ranks, in CPU time of rank 0."""

import argparse
import random
import statistics
import time

import torch
import torch.distributed as dist
from timing import on_local_ranks, say

import shardplan as sp

RANKS, WIDTH = 2, 64
MESH = sp.Mesh((RANKS,))


def rebalance(counts, rank):
    """Rows go from one uneven split to another."""
    rows = counts[0][0] + counts[0][1] + counts[1][0]
    before, after = ([cut, rows - cut] for cut in (counts[0][0] + counts[0][1], counts[0][0]))
    local = torch.ones(before[rank], WIDTH)
    sent = [[counts[0][0], counts[0][1]], [0, counts[1][0]]]

    def ours():
        src, dst = (sp.Layout((rows, WIDTH), MESH, f"S(0,sizes={n})") for n in (before, after))
        return sp.execute(sp.plan(src, dst), local, check=False)

    def theirs():
        out = torch.empty(after[rank], WIDTH)
        dist.all_to_all_single(out, local, [own[rank] for own in sent], sent[rank])
        return out

    return ours, theirs


def sequence_to_heads(counts, rank):
    """Each rank's part of a sequence becomes its part of the columns."""
    sizes = counts[0]
    local = torch.ones(sizes[rank], WIDTH)

    def ours():
        shape = sum(sizes), WIDTH
        src, dst = sp.Layout(shape, MESH, f"S(0,sizes={sizes})"), sp.Layout(shape, MESH, "S(1)")
        return sp.execute(sp.plan(src, dst), local, check=False)

    def theirs():
        packed = local.unflatten(1, (RANKS, -1)).transpose(0, 1).reshape(-1, WIDTH // RANKS)
        out = torch.empty(sum(sizes), WIDTH // RANKS)
        dist.all_to_all_single(out, packed, sizes, [sizes[rank]] * RANKS)
        return out

    return ours, theirs


def tokens_to_experts(counts, rank):
    """A rank knows only what it sends, so the peer exchanges sizes first."""
    local = torch.ones(sum(counts[rank]), WIDTH)

    def theirs():
        incoming = torch.empty(RANKS, dtype=torch.int64)
        dist.all_to_all_single(incoming, torch.tensor(counts[rank]))
        sizes = incoming.tolist()
        out = torch.empty(sum(sizes), WIDTH)
        dist.all_to_all_single(out, local, sizes, counts[rank])
        return out

    return lambda: sp.collectives.all_to_all(local, sizes=counts[rank]), theirs


CASES = {
    "`S(0,sizes=...)` to other sizes": rebalance,
    "`S(0,sizes=...)` to `S(1)`": sequence_to_heads,
    "`collectives.all_to_all`": tokens_to_experts,
}


def main(calls):
    rng, rank = random.Random(0), dist.get_rank()
    say("| New sizes | shardplan, ms | `all_to_all_single`, ms | Above it, ms |\n|-|-:|-:|-:|")
    for title, case in CASES.items():
        seconds = [], []
        for _ in range(calls):
            counts = [[rng.randrange(1, 200) for _ in range(RANKS)] for _ in range(RANKS)]
            results = []
            for times, call in zip(seconds, case(counts, rank), strict=True):
                dist.barrier()
                started = time.process_time()
                results.append(call())
                times.append(time.process_time() - started)
            assert torch.equal(*results)
        ours, theirs = (1e3 * statistics.median(times) for times in seconds)
        say(f"| {title} | {ours:.2f} | {theirs:.2f} | {ours - theirs:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=300)
    on_local_ranks(RANKS, main, parser.parse_args().calls)
