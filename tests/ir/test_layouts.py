"""Notation, geometry and the refusal of bad layouts."""

import gc
import pickle

import numpy as np
import pytest
from hypothesis import given
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import shardplan as sp

from strategies import problems, sides_of

MESH = sp.Mesh((4, 2))


def rows_on(layout):
    whole = sp.Layout(layout.shape, sp.Mesh((1,)), "R")
    held = sp.simulate(sp.plan(whole, layout, "int64"), {0: np.arange(layout.shape[0])})
    return {rank: rows.tolist() for rank, rows in held.items()}


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("(Shard(dim=0), Replicate())", "S(0),R"),
        ("[_StridedShard(dim=0, sf=3), Partial(sum)]", "_S(0,3),P"),
        ("S(0)R", "S(0),R"),
        ("Spec(f32[33, 8](S(0)[1]S(0)[0]))", "S(0)[1],S(0)[0]"),
        ("R,S(1,sizes=(3, 5))", "R,S(1,sizes=[3,5])"),
        ("RP(max)", "R,P(max)"),
        (" S( -1 ) ,\n R ", "S(1),R"),
        ("_S(0,2),S(0)", "S(0)[1],S(0)[0]"),
        ("S(0)[0],S(0)[1]", "S(0),S(0)"),
        (["S(1)", "P(avg)"], "S(1),P(avg)"),
        ((Shard(1), Partial("max")), "S(1),P(max)"),
        ((_StridedShard(0, split_factor=3), Replicate()), "_S(0,3),R"),
        (repr((_StridedShard(0, split_factor=2), Shard(0))), "_S(0,2),S(0)"),
    ],
)
def test_spellings(written, meant):
    assert sp.Layout((33, 8), MESH, written) == sp.Layout((33, 8), MESH, meant)


@pytest.mark.parametrize(
    ("placement", "rows"),
    [
        ("S(0)", [[0, 1, 2], [3, 4, 5], [6, 7, 8], []]),
        ("B(0)", [[0, 1, 2], [3, 4], [5, 6], [7, 8]]),
        ("S(0,sizes=[5,1,0,3])", [[0, 1, 2, 3, 4], [5], [], [6, 7, 8]]),
        ("_S(0,2)", [[0, 1, 5], [2, 3, 6], [4, 7], [8]]),
        ("C(0,2)", [[0, 1, 8], [2, 3], [4, 5], [6, 7]]),
        ("Z(0)", [[0, 1, 8], [2, 7], [3, 6], [4, 5]]),
    ],
)
def test_nine_rows_over_four_ranks(placement, rows):
    assert rows_on(sp.Layout((9,), sp.Mesh((4,)), placement)) == dict(enumerate(rows))


def test_split_factors_that_spell_an_order_mean_that_order():
    assert rows_on(sp.Layout((33,), MESH, "_S(0,2),S(0)"))[6] == [15, 16]
    assert rows_on(sp.Layout((33,), MESH, "_S(0,2)[0],S(0)[1]"))[6] == [15, 16, 29]


@given(problems())
def test_local_shapes_and_round_trips(problem):
    for side in sides_of(problem):
        layout = side.layout()
        assert pickle.loads(pickle.dumps(layout)) == layout
        for rank in range(9):
            shapes = [tuple(map(len, shard.indices)) for shard in side.shards if shard.rank == rank]
            assert layout.local_shape(rank) == (shapes[0] if len(shapes) == 1 else shapes or None)


@pytest.mark.parametrize(
    ("placements", "message"),
    [
        ("S(2),R", r"Dim 2 in S\(2\) is out of range for shape \(12, 8\); use a dim from -2 to 1"),
        ("S(0,sizes=[5,1,0,5]),R", "add up to 11, but there are 12"),
        ("S(0,sizes=[6,6]),R", "lists 2 sizes, but its mesh axis has 4"),
        ("Shrad(0),R", r"'Shrad\(0\)' is unknown \(did you mean Shard\?\)"),
        ("S(0)", r"Mesh \(4, 2\) needs 2 placements, but 'S\(0\)' has 1"),
        ("S(0,R", "lacks its dim or its closing bracket"),
        ("_S(0,0),R", "a whole number above 0"),
        ("P(mean),R", "one of sum, avg"),
        ("P(sum),P(max)", "do not commute"),
        ("P(avg,weights=[0,0,0,0]),R", "at least one above 0"),
        ("S(0)[0],S(0)[0]", "not a valid order"),
        ({"S(0)", "S(1)"}, "neither text nor a sequence"),
        (None, "neither text nor a sequence"),
    ],
)
def test_bad_placements(placements, message):
    with pytest.raises(sp.ShardplanError, match=message):
        sp.Layout((12, 8), MESH, placements)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sp.Mesh((2, 2), ranks=[0, 1, 1, 2]), "Rank 1 is listed twice"),
        (lambda: sp.Mesh((2, 2), ranks=[0, 1, 2]), "has 3 entries"),
        (lambda: sp.Mesh((2, 0)), "at least 1"),
        (lambda: sp.Mesh(4), "not a sequence"),
        (lambda: sp.Mesh((2, 2), names=("dp",)), "one distinct string for each axis"),
        (lambda: sp.Mesh((10**6, 10**6)), "above the limit"),
        (lambda: sp.Layout((4, -1), MESH, "R,R"), "is -1"),
        (lambda: sp.Layout((4.5,), MESH, "R,R"), "is 4.5"),
        (lambda: sp.Layout((10**9, 10**9), MESH, "R,R"), "above the limit"),
    ],
)
def test_bad_meshes_and_shapes(build, message):
    with pytest.raises(sp.ShardplanError, match=message):
        build()


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ({0: [((0, 0), (8, 4))], 3: [((0, 3), (8, 8))]}, r"ranks 0 and 3 overlap in \[0:8, 3:4\]"),
        ({0: [((0, 0), (8, 3))], 1: [((0, 4), (8, 8))]}, r"holds \[0:8, 3:4\].*ranks \[0, 1\]"),
        ({0: [((0, 0), (8, 9))]}, "does not fit shape"),
        ({0: [((0, 0), (8, 8))] * 2}, "twice"),
        ({0: ((0, 0), (8, 8))}, "not a list of boxes"),
        ({}, "no box for any rank"),
    ],
)
def test_bad_boxes(boxes, message):
    with pytest.raises(sp.ShardplanError, match=message):
        sp.Layout.from_boxes((8, 8), boxes)


@pytest.mark.parametrize(
    ("src", "options", "message"),
    [
        ("R,R", {"dtype": "flaot32"}, "did you mean float32"),
        *(("R,R", {"dtype": name}, "smaller than a byte") for name in ("torch.int4", "nvfp4")),
        ("R,R", {"dtype": np.floating}, "is unknown"),
        ("R,R", {"objective": "speed"}, "use 'time' or 'bytes'"),
        ("R,R", {"topology": 100}, "not a Topology"),
        ("P(avg),R", {"dtype": "int32"}, "truncated"),
        ("P,R", {"dtype": "fp8"}, "cannot reduce"),
        ("P(max),R", {"dtype": "complex64"}, "no order"),
    ],
)
def test_bad_options(src, options, message):
    with pytest.raises(sp.ShardplanError, match=message):
        sp.plan(sp.Layout((8,), MESH, src), sp.Layout((8,), MESH, "S(0),R"), **options)


@pytest.mark.parametrize("is_enabled", [True, False])
def test_reading_boxes_leaves_the_garbage_collector_as_it_was(is_enabled):
    (gc.enable if is_enabled else gc.disable)()
    try:
        sp.Layout.from_boxes((4,), {0: [((0,), (4,))]})
        assert gc.isenabled() == is_enabled
        with pytest.raises(sp.ShardplanError, match="No rank holds"):
            sp.Layout.from_boxes((4,), {0: [((0,), (3,))]})
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()
