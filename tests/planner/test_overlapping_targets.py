"""Targets whose boxes overlap or leave gaps, and the boxes that a layout gives a rank."""

import itertools
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import shardplan as sp
from shardplan.executor import as_result, listed
from shardplan.planner import adjoint_of

from tiers import examples

SHAPE = (7, 6)
FULL = np.arange(42.0).reshape(SHAPE)
EDGES = [st.lists(st.integers(0, n), min_size=2, max_size=2).map(sorted) for n in SHAPE]
BOX = st.tuples(*EDGES).map(lambda edges: tuple(zip(*edges, strict=True)))
BOXES = st.dictionaries(st.integers(0, 4), st.lists(BOX, min_size=1, max_size=2), min_size=1)
SLOW = sp.Topology(ranks_per_node=2, intra=sp.Link(1e5, 1e-6), inter=sp.Link(1e3, 1e-5))
TOPOLOGIES = st.sampled_from([None, SLOW, sp.Topology(ranks_per_node=2, nccl={})])
ROWS = [np.s_[:3], np.s_[3:6], np.s_[6:]]


def cut(box):
    return tuple(map(slice, *box))


@examples(120)
@given(BOXES, st.sampled_from(["S(0)", "R", "P"]), TOPOLOGIES, st.sampled_from([None, 700]))
def test_values_gradients_and_the_floor(boxes, placement, topology, memory_limit):
    src = sp.Layout(SHAPE, sp.Mesh((3,)), placement)
    dst = sp.Layout.from_boxes(SHAPE, boxes, strict=False)
    assert pickle.loads(pickle.dumps(dst)) == dst
    try:
        plan = sp.plan(src, dst, "float64", topology, memory_limit=memory_limit)
    except sp.ShardplanError as error:
        assert "raise the memory limit" in str(error)
        return
    sp.verify(plan := sp.Plan.from_json(plan.to_json()))
    assert plan.cost.seconds >= plan.floor.seconds * (1 - 1e-9)
    regions = ROWS if placement == "S(0)" else [np.s_[:]] * 3
    found = sp.simulate(plan, {rank: FULL[own] for rank, own in enumerate(regions)})
    whole = FULL * (3 if placement == "P" else 1)
    due = {rank: as_result([whole[cut(box)] for box in own]) for rank, own in boxes.items()}
    np.testing.assert_equal(found, due)

    uses = np.zeros((5, *SHAPE), int)
    for rank, own in boxes.items():
        for box in own:
            uses[rank][cut(box)] += 1
    if placement != "P":
        lacking = uses > 0
        for rank, own in enumerate(regions):
            lacking[rank][own] = False
        assert plan.floor.total_bytes == 8 * lacking.sum()
    if uses.max() == 1:
        least = sp.plan(src, dst, "float64", topology, "bytes")
        assert least.cost.total_bytes == least.floor.total_bytes
    if placement == "S(0)" and memory_limit is None:
        back = sp.simulate(adjoint_of(plan), due)
        np.testing.assert_equal(np.concatenate([back[r] for r in range(3)]), FULL * uses.sum(0))


def halos(rank):
    mesh = sp.Mesh((3,))
    boxes = {r: [((max(3 * r - 1, 0), 1), (min(3 * r + 4, 7), 6))] for r in range(3)}
    dst = sp.Layout.from_boxes(SHAPE, boxes, strict=False)
    if rank < 3:
        local = torch.tensor(FULL[ROWS[rank]], requires_grad=True)
        result = sp.execute(sp.plan(sp.Layout(SHAPE, mesh, "S(0)"), dst, "float64"), local)
        assert result.tolist() == FULL[cut(boxes[rank][0])].tolist()
        result.sum().backward()
        uses = np.outer([1, 1, 2, 2, 1, 2, 2], [0, 1, 1, 1, 1, 1])
        assert local.grad.tolist() == uses[ROWS[rank]].tolist()


@pytest.mark.parametrize("pool", ["workers", "nccl_path_workers"])
def test_an_overlap_has_its_gradient_summed(request, pool):
    request.getfixturevalue(pool).run(halos)


def test_a_source_must_tile():
    whole = sp.Layout((4,), sp.Mesh((1,)), "R")
    for boxes in ({0: [((0,), (3,))]}, {0: [((0,), (3,))], 1: [((2,), (4,))]}):
        with pytest.raises(sp.ShardplanError, match="only a target may"):
            sp.plan(sp.Layout.from_boxes((4,), boxes, strict=False), whole)
    assert not sp.plan(sp.Layout.from_boxes((4,), {0: [((0,), (4,))]}, strict=False), whole).steps


@pytest.mark.parametrize("placements", ["S(0),S(1)", "C(0,2),Z(1)", "_S(1,3),R", "Z(0),C(0)"])
def test_local_boxes_come_in_local_order(placements):
    layout = sp.Layout(SHAPE, sp.Mesh((2, 2)), placements)
    whole = sp.Layout(SHAPE, sp.Mesh((1,)), "R")
    for rank, shard in sp.simulate(sp.plan(whole, layout, "float64"), {0: FULL}).items():
        boxes = layout.local_boxes(rank)
        runs = [list(dict.fromkeys((lo[d], hi[d]) for lo, hi in boxes)) for d in range(2)]
        assert [tuple(zip(*box, strict=True)) for box in boxes] == list(itertools.product(*runs))
        index = [[n for run in own for n in range(*run)] for own in runs]
        assert np.array_equal(FULL[np.ix_(*index)], *listed(shard))
    assert layout.local_boxes(9) == []
