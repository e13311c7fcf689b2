"""Times moves whose uneven sizes are new at every call, in the mean CPU time of a rank."""

import argparse
import random
import statistics
import time
from itertools import accumulate, pairwise

import torch
import torch.distributed as dist
from timing import on_local_ranks, say

import shardplan as sp

WIDTH = 64


def rebalance(counts, rank, mesh):
    """Rows go from one uneven split to another."""
    before, after = [sum(own) for own in counts], [sum(own) for own in zip(*counts, strict=True)]
    local, shape = torch.rand(before[rank], WIDTH), (sum(before), WIDTH)

    def ours():
        src, dst = (sp.Layout(shape, mesh, f"S(0,sizes={n})") for n in (before, after))
        return sp.execute(sp.plan(src, dst), local, check=False)

    def theirs():
        held, wanted = (list(pairwise(accumulate(n, initial=0))) for n in (before, after))
        received, sent = (
            [max(min(stop, mine[rank][1]) - max(start, mine[rank][0]), 0) for start, stop in others]
            for mine, others in ((wanted, held), (held, wanted))
        )
        out = torch.empty(after[rank], WIDTH)
        dist.all_to_all_single(out, local, received, sent)
        return out

    return ours, theirs


def sequence_to_heads(counts, rank, mesh):
    """Each rank's part of a sequence becomes its part of the columns."""
    sizes, ranks = counts[0], len(counts)
    local = torch.rand(sizes[rank], WIDTH)

    def ours():
        shape = sum(sizes), WIDTH
        src, dst = sp.Layout(shape, mesh, f"S(0,sizes={sizes})"), sp.Layout(shape, mesh, "S(1)")
        return sp.execute(sp.plan(src, dst), local, check=False)

    def theirs():
        packed = local.unflatten(1, (ranks, -1)).transpose(0, 1).reshape(-1, WIDTH // ranks)
        out = torch.empty(sum(sizes), WIDTH // ranks)
        dist.all_to_all_single(out, packed.contiguous(), sizes, [sizes[rank]] * ranks)
        return out

    return ours, theirs


def tokens_to_experts(counts, rank, mesh):
    """A rank knows only what it sends, so the peer exchanges sizes first."""
    local = torch.rand(sum(counts[rank]), WIDTH)

    def theirs():
        incoming = torch.empty(len(counts), dtype=torch.int64)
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
    rng, rank, ranks = random.Random(0), dist.get_rank(), dist.get_world_size()
    say(f"| New sizes, {ranks} ranks | shardplan, ms | `all_to_all_single`, ms | Ratio |")
    say("|-|-:|-:|-:|")
    for title, case in CASES.items():
        seconds = torch.zeros(2, calls, dtype=torch.float64)
        for number in range(calls):
            counts = [[rng.randrange(1, 200) for _ in range(ranks)] for _ in range(ranks)]
            results = []
            for times, call in zip(seconds, case(counts, rank, sp.Mesh((ranks,))), strict=True):
                dist.barrier()
                started = time.process_time()
                results.append(call())
                times[number] = time.process_time() - started
            assert torch.equal(*results)
        dist.all_reduce(seconds)
        ours, theirs = (1e3 * statistics.median(times) / ranks for times in seconds.tolist())
        say(f"| {title} | {ours:.2f} | {theirs:.2f} | {ours / theirs:.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=200)
    parser.add_argument("--ranks", type=int, default=4)
    arguments = parser.parse_args()
    on_local_ranks(arguments.ranks, main, arguments.calls)
