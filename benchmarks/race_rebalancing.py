"""Races rebalancing experts in place against hand-written sends, in the mean CPU time of a rank.

In each of 8 layers, 4 of 32 experts of 256 KiB change places among 4 ranks. The maps are new at
every call, and our time includes building the layouts and planning.
"""

import argparse
import random
import statistics
import time

import torch
import torch.distributed as dist
from timing import on_local_ranks, say

import shardplan as sp

RANKS, LAYERS, SLOTS, EXPERT = 4, 8, 8, (256, 256)


def swapped(slots, rng):
    """Return the map after each rank has passed one expert to the next."""
    new, places = [list(own) for own in slots], [rng.randrange(SLOTS) for _ in slots]
    for rank, place in enumerate(places):
        new[rank][place] = slots[rank - 1][places[rank - 1]]
    return new


def ours(stacks, old, new):
    shape = RANKS * SLOTS, *EXPERT
    ends = {
        name: [sp.Layout.from_indices(shape, dict(enumerate(maps[name]))) for maps in (old, new)]
        for name in stacks
    }
    sp.execute(sp.plan_many(ends), stacks, out=stacks, check=False)


def theirs(stacks, old, new):
    """As vLLM does: layer by layer, receive into a buffer, and then copy into the slots."""
    rank = dist.get_rank()
    for name, stack in stacks.items():
        home = {e: (r, slot) for r, own in enumerate(old[name]) for slot, e in enumerate(own)}
        operations, arrived = [], []
        for receiver, own in enumerate(new[name]):
            for slot, expert in enumerate(own):
                sender, held = home[expert]
                if sender == rank != receiver:
                    operations.append(dist.P2POp(dist.isend, stack[held], receiver))
                elif receiver == rank != sender:
                    arrived.append((slot, torch.empty(EXPERT)))
                    operations.append(dist.P2POp(dist.irecv, arrived[-1][1], sender))
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        for slot, weights in arrived:
            stack[slot].copy_(weights)


def race_case(shares_a_map, calls):
    rng, rank, names = random.Random(0), dist.get_rank(), [f"layer{n}" for n in range(LAYERS)]
    old = {name: torch.arange(RANKS * SLOTS).view(RANKS, SLOTS).tolist() for name in names}
    stacks = {
        n: torch.tensor(old[n][rank]).float()[:, None, None].repeat(1, *EXPERT) for n in names
    }
    seconds = torch.zeros(2, calls, dtype=torch.float64)
    for number in range(calls):
        for times, call in zip(seconds, (ours, theirs), strict=True):
            new = {name: swapped(old[name], rng) for name in names}
            new = dict.fromkeys(names, new[names[0]]) if shares_a_map else new
            dist.barrier()
            started = time.process_time()
            call(stacks, old, new)
            times[number] = time.process_time() - started
            assert all(stacks[name][:, -1, -1].tolist() == new[name][rank] for name in names)
            old = new
    dist.all_reduce(seconds)
    return (1e3 * statistics.median(times) / RANKS for times in seconds.tolist())


def main(calls):
    say("| Experts swapped | shardplan, ms | By hand, ms | Ratio |\n|-|-:|-:|-:|")
    for title, shares_a_map in (("One map for all layers", True), ("A map for each layer", False)):
        own, peer = race_case(shares_a_map, calls)
        say(f"| {title} | {own:.2f} | {peer:.2f} | {own / peer:.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=40)
    on_local_ranks(RANKS, main, parser.parse_args().calls)
