"""Tensors that go to different ranks travel side by side."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardplan as sp

from programs import programs
from strategies import TOPOLOGIES
from tiers import examples, full

SLOW = TOPOLOGIES[2:5] + TOPOLOGIES[7:]  # on which bytes count, even for small tensors


def at(shape, rank):
    return sp.Layout(shape, sp.Mesh((1,), ranks=[rank]), "R")


@pytest.mark.parametrize("limit", [None, full("256MiB")])
@pytest.mark.parametrize("topology", ["h100", sp.Topology(ranks_per_node=8)])
@pytest.mark.parametrize("way", [1, full(-1)], ids=["gather", "scatter"])
def test_large_matrices_keep_up_with_one_all_to_all(way, topology, limit):
    mesh, rows = sp.Mesh((16,)), (28672, 8192, 1024)
    moves = {
        f"{rank}.{n}": (sp.Layout((n, 8192), mesh, "S(0)"), at((n, 8192), rank))[::way]
        for rank in mesh.ranks
        for n in rows
    }
    stacked = (sp.Layout((16, sum(rows), 8192), mesh, text) for text in ("S(1)", "S(0)"))
    together = sp.plan(*stacked, "bfloat16", topology).cost
    cost = sp.plan_many(moves, "bfloat16", topology, memory_limit=limit).cost
    assert cost.total_bytes == together.total_bytes and cost.seconds < 1.3 * together.seconds


@examples(25)
@given(
    st.lists(st.tuples(st.integers(1, 60), st.integers(0, 3)), min_size=4, max_size=9),
    st.sampled_from(["S(0)", "S(1)", "R", "P"]),
    st.sampled_from(SLOW),
    st.sampled_from([6000, 12000]),
)
def test_values_and_scratch(matrices, placement, topology, limit):
    moves, inputs, due = {}, {rank: {} for rank in range(4)}, {}
    for number, (rows, owner) in enumerate(matrices):
        name, full = str(number), np.arange(64.0 * rows).reshape(4 * rows, 16) + number
        moves[name] = sp.Layout(full.shape, sp.Mesh((4,)), placement), at(full.shape, owner)
        shards = np.split(full, 4, int(placement[2])) if placement[0] == "S" else [full] * 4
        for rank, shard in enumerate(shards):
            inputs[rank][name] = shard
        due.setdefault(owner, {})[name] = full * (4 if placement == "P" else 1)
    plan = sp.plan_many(moves, float, topology, memory_limit=limit)
    sp.verify(plan := sp.Plan.from_json(plan.to_json()))
    np.testing.assert_equal(sp.simulate(plan, inputs), due)
    assert max(program.scratch_bytes for program in programs(plan)) <= limit


def test_buckets_grow_only_into_room_that_is_offered():
    rows = sp.Layout((28672, 8192), sp.Mesh((64,)), "S(0)")
    moves = {str(n): (rows, at(rows.shape, 0)) for n in range(16)}
    usual, roomy = (sp.plan_many(moves, "bfloat16", "h100", memory_limit=n) for n in (None, 2**33))
    assert usual.cost.scratch_bytes <= 2**29 < roomy.cost.scratch_bytes <= 2**33
    assert roomy.cost.seconds < 0.9 * usual.cost.seconds
