"""Times the host's work in a repeated move against the copy and the call that one would write.

It is one rank of 8 on torch's fake backend, with small tensors, so that no copy or wait hides it.
"""

import argparse
import statistics
import time
from functools import partial
from itertools import cycle

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardplan as sp

RANKS, SIDE, TENSORS = 8, 64, 32
ROWS, COLUMNS, WHOLE = (
    sp.Layout((SIDE, SIDE), sp.Mesh((RANKS,)), p) for p in ("S(0)", "S(1)", "R")
)
PART = SIDE // RANKS


def by_columns(local):
    return local.view(PART, RANKS, PART).transpose(0, 1)


def with_out():
    plan, local, out = sp.plan(ROWS, COLUMNS), torch.ones(PART, SIDE), torch.ones(SIDE, PART)
    packed = torch.empty(SIDE, PART)
    by_peer = packed.view(RANKS, PART, PART)

    def theirs():
        by_peer.copy_(by_columns(local))
        dist.all_to_all_single(out, packed)

    return lambda: sp.execute(plan, local, out), theirs


def with_fresh_buffers():
    plan = sp.plan(ROWS, COLUMNS)

    def theirs():
        out = torch.empty(SIDE, PART)
        dist.all_to_all_single(out, by_columns(torch.empty(PART, SIDE)).reshape(SIDE, PART))

    return lambda: sp.execute(plan, torch.empty(PART, SIDE)), theirs


def at_new_addresses(count=4000):
    plan, packed = sp.plan(ROWS, COLUMNS), torch.empty(SIDE, PART)
    by_peer = packed.view(RANKS, PART, PART)
    pairs = cycle([(torch.ones(PART, SIDE), torch.ones(SIDE, PART)) for _ in range(count)])

    def theirs():
        local, out = next(pairs)
        by_peer.copy_(by_columns(local))
        dist.all_to_all_single(out, packed)

    return lambda: sp.execute(plan, *next(pairs)), theirs


def with_no_copy():
    plan, local, out = sp.plan(ROWS, WHOLE), torch.ones(PART, SIDE), torch.ones(SIDE, SIDE)
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    return lambda: sp.execute(plan, local, out), lambda: gather(out, local)


def many_tensors(as_transfer=False):
    """The peer packs all tensors for one call, as the plan does."""
    local = {f"w{n}": torch.ones(PART, SIDE) for n in range(TENSORS)}
    out = {name: torch.ones(SIDE, PART) for name in local}
    plan = sp.plan_many(dict.fromkeys(local, (ROWS, COLUMNS)))
    packed, received = torch.empty(2, RANKS, TENSORS, PART, PART)

    def theirs():
        for slot, shard in zip(packed.unbind(1), local.values(), strict=True):
            slot.copy_(by_columns(shard))
        dist.all_to_all_single(received, packed)
        for slot, shard in zip(received.unbind(1), out.values(), strict=True):
            shard.view(RANKS, PART, PART).copy_(slot)

    if as_transfer:
        ends = (
            {n: (shard, end) for n, shard in side.items()}
            for side, end in ((local, ROWS), (out, COLUMNS))
        )
        return sp.Transfer(*ends).run, theirs
    return lambda: sp.execute(plan, local, out), theirs


CASES = {
    "`S(0) -> S(1)` with `out=`": with_out,
    "`S(0) -> S(1)` with fresh buffers": with_fresh_buffers,
    "`S(0) -> S(1)` at addresses that never recur": at_new_addresses,
    "`S(0) -> R` with `out=`": with_no_copy,
    f"{TENSORS} tensors `S(0) -> S(1)` with `out=`": many_tensors,
    "The same as a `Transfer`": partial(many_tensors, as_transfer=True),
}


def main(laps, calls=50):
    torch.set_num_threads(1)
    dist.init_process_group("fake", store=FakeStore(), rank=3, world_size=RANKS)
    print("| Repeated move | `execute`, µs | By hand, µs | Ratio |\n|-|-:|-:|-:|")
    for title, case in CASES.items():
        contestants, seconds = case(), ([], [])
        for _ in range(laps):
            for own, call in zip(seconds, contestants, strict=True):
                call()
                started = time.thread_time()
                for _ in range(calls):
                    call()
                own.append((time.thread_time() - started) / calls)
        ours, theirs = (1e6 * statistics.median(own) for own in seconds)
        print(f"| {title} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--laps", type=int, default=30)
    main(parser.parse_args().laps)
