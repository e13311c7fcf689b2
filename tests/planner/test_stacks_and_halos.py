"""Layouts of listed indices and layouts with halos, against plain indexing."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardplan as sp
from shardplan.executor import as_result, listed

import strategies
from oracle import Side
from tiers import examples

SHAPE = (7, 6)
FULL = np.arange(1.0, 43).reshape(SHAPE)
LIMITS = st.sampled_from([None, None, 900])


@st.composite
def stacks(draw, covers):
    """A layout of indices, and {rank: [the indices on each dim of its one shard]}."""
    dim = draw(st.sampled_from([0, 0, 1]))
    lists = st.lists(st.integers(0, SHAPE[dim] - 1), max_size=5)
    held = draw(st.dictionaries(st.integers(0, 7), lists, min_size=1, max_size=5))
    for index in range(SHAPE[dim]) if covers else ():
        if not any(index in own for own in held.values()):
            held[draw(st.sampled_from(sorted(held)))].append(index)
    indices = {
        rank: [[np.array(own, int) if d == dim else np.arange(n) for d, n in enumerate(SHAPE)]]
        for rank, own in held.items()
    }
    return sp.Layout.from_indices(SHAPE, held, dim - 2 * draw(st.booleans())), indices


@st.composite
def others(draw):
    """A layout on a mesh or of boxes, and each rank's indices as in `stacks`."""
    on_mesh = strategies.grids(8).flatmap(lambda grid: strategies.on_mesh(SHAPE, grid, []))
    side, indices = Side(SHAPE, draw(on_mesh | strategies.in_boxes(SHAPE, 8))), {}
    for shard in side.shards:
        indices.setdefault(shard.rank, []).append(shard.indices)
    return side.layout(), indices


@st.composite
def halos(draw):
    """A layout with a halo, its indices, and those two of its base."""
    base, inner = draw(others() | stacks(covers=True))
    sides, width = st.tuples(st.sampled_from([1, 0, 2, 9]), st.integers(0, 2)), []
    for dim in range(2):
        steps = [np.diff(own[dim]) for shards in inner.values() for own in shards]
        width.append(draw(sides) if all((own == 1).all() for own in steps) else (0, 0))
    periodic = draw(st.tuples(st.booleans(), st.booleans()))

    def widened(own, extent, sides, wraps):
        if not len(own) or sides == (0, 0):
            return own
        wide = np.arange(own[0] - sides[0], own[-1] + 1 + sides[1])
        return wide % extent if wraps else wide[(wide >= 0) & (wide < extent)]

    indices = {
        rank: [list(map(widened, own, SHAPE, width, periodic)) for own in shards]
        for rank, shards in inner.items()
    }
    return base.with_halo(width, periodic), indices, base, inner


def shards_of(full, indices):
    return {
        rank: as_result([full[np.ix_(*own)] for own in shards]) for rank, shards in indices.items()
    }


def check_move(src, held, dst, wanted, options, limit):
    """Check values, the floor and the adjoint of a plan that has been saved and opened."""
    assert pickle.loads(pickle.dumps((src, dst))) == (src, dst)
    try:
        plan = sp.plan(src, dst, "float64", memory_limit=limit, **options)
    except sp.ShardplanError as error:
        assert "raise the memory limit" in str(error)
        return
    sp.verify(plan := sp.Plan.from_json(plan.to_json()))
    assert plan.cost.seconds >= plan.floor.seconds * (1 - 1e-9)
    np.testing.assert_equal(sp.simulate(plan, shards_of(FULL, held)), shards_of(FULL, wanted))

    uses = np.zeros((2, 8, *SHAPE), int)
    for side, indices in zip(uses, (held, wanted), strict=True):
        for rank, shards in indices.items():
            for own in shards:
                np.add.at(side[rank], np.ix_(*own), 1)
    assert plan.floor.total_bytes == 8 * ((uses[1] > 0) & (uses[0] == 0)).sum()

    if limit is None:
        sp.verify(back := sp.Plan.from_json(plan.adjoint().to_json()))
        summed = np.zeros(SHAPE)
        for rank, result in sp.simulate(back, shards_of(FULL, wanted)).items():
            for own, shard in zip(held[rank], listed(result), strict=True):
                np.add.at(summed, np.ix_(*own), shard)
        np.testing.assert_equal(summed, FULL * uses[1].sum(axis=0))


@examples(150)
@given(stacks(covers=True), stacks(covers=False) | others(), strategies.options(), LIMITS)
def test_from_a_stack(src, dst, options, limit):
    check_move(*src, *dst, options, limit)


@examples(60)
@given(others(), stacks(covers=False), strategies.options(), LIMITS)
def test_into_a_stack(src, dst, options, limit):
    check_move(*src, *dst, options, limit)


@examples(80)
@given(halos(), st.none() | others(), strategies.options(), LIMITS)
def test_into_halos(halo, other, options, limit):
    dst, wanted, base, inner = halo
    check_move(*(other or (base, inner)), dst, wanted, options, limit)
    for rank, shards in wanted.items():
        interiors = dst.interior(rank) if len(shards) > 1 else [dst.interior(rank)]
        for own, slices, due in zip(shards, interiors, inner[rank], strict=True):
            np.testing.assert_equal(FULL[np.ix_(*own)][slices], FULL[np.ix_(*due)])


@examples(200)
@given(others() | stacks(covers=False) | halos().map(lambda halo: halo[:2]))
def test_every_layout_tells_its_indices(case):
    layout, indices = case
    for rank, shards in indices.items():
        np.testing.assert_equal(layout.global_indices(rank), as_result(list(map(tuple, shards))))
        assert layout.local_shape(rank) == as_result([tuple(map(len, own)) for own in shards])
        if all((np.diff(along) == 1).all() for own in shards for along in own):
            slices = layout.local_slices(rank) if len(shards) > 1 else [layout.local_slices(rank)]
            np.testing.assert_equal([FULL[s] for s in slices], [FULL[np.ix_(*o)] for o in shards])
        else:
            with pytest.raises(sp.ShardplanError, match="use global_indices"):
                layout.local_slices(rank)
    assert layout.global_indices(9) is layout.local_slices(9) is None


def test_a_copy_that_is_in_its_place_is_read_there():
    twice = sp.Layout.from_indices((2,), {0: [0, 0, 1]})
    moved = sp.Layout.from_indices((2,), {0: [1, 0, 0]})
    assert sp.simulate(sp.plan(twice, moved, float), {0: np.array([1.0, 2, 3])})[0].tolist() == [
        3,
        2,
        1,
    ]


@pytest.mark.parametrize("limit", [None, 500, 900])
def test_the_adjoint_of_many_tensors(limit):
    blocks = sp.Layout(SHAPE, sp.Mesh((2,)), "B(0)")
    ends = {
        "a": blocks.with_halo((1, 0), True),
        "b": sp.Layout(SHAPE, blocks.mesh, "R"),
        "c": blocks,
    }
    plan = sp.plan_many({n: (blocks, dst) for n, dst in ends.items()}, float, memory_limit=limit)
    sp.verify(back := plan.adjoint())
    assert back.adjoint and not plan.adjoint and back.memory_limit == limit
    ones = {rank: {n: np.ones(dst.local_shape(rank)) for n, dst in ends.items()} for rank in (0, 1)}
    found = {name: own[:, 0].tolist() for name, own in sp.simulate(back, ones)[0].items()}
    assert found == {"a": [2, 1, 1, 2], "b": [2] * 4, "c": [1] * 4}


def test_a_halo_is_priced_as_one_message_for_each_neighbour():
    blocks = sp.Layout((40, 40, 40), sp.Mesh((4, 4, 4)), "B(0),B(1),B(2)")
    only_messages = sp.Topology(intra=sp.Link(1e18, 0, overhead=1), copy_bandwidth=1e18)
    plan = sp.plan(blocks, blocks.with_halo(2, periodic=True), float, only_messages, "bytes")
    assert plan.cost.seconds == pytest.approx(26) == plan.adjoint().cost.seconds


BLOCKS = sp.Layout(SHAPE, sp.Mesh((2,)), "B(0)")


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: sp.Layout.from_indices(SHAPE, [[0]]), "name no rank"),
        (lambda: sp.Layout.from_indices(SHAPE, {0: [7]}), "lists index 7"),
        (lambda: sp.Layout.from_indices(SHAPE, {0: [-1]}), "-1"),
        (lambda: sp.Layout.from_indices(SHAPE, {0: [0.5]}), "0.5"),
        (lambda: sp.Layout.from_indices(SHAPE, {0: [0]}, dim=2), "has no dim 2"),
        (lambda: sp.plan(sp.Layout.from_indices(SHAPE, {0: [0]}), BLOCKS), "leave a gap"),
        (lambda: BLOCKS.with_halo(-1), "-1"),
        (lambda: BLOCKS.with_halo([1, 1, 1]), "has 2 dims"),
        (lambda: BLOCKS.with_halo([1, (1, 2, 3)]), "not a pair"),
        (lambda: BLOCKS.with_halo(1, "yes"), "True or False"),
        (lambda: BLOCKS.with_halo(1).with_halo(1), "has no halo"),
        (lambda: sp.Layout(SHAPE, BLOCKS.mesh, "P").with_halo(1), "has no halo"),
        (lambda: sp.Layout(SHAPE, BLOCKS.mesh, "C(1)").with_halo(1), "not contiguous along dim 1"),
        (lambda: sp.plan(BLOCKS, BLOCKS.with_halo(1), "S3").adjoint(), "cannot be summed"),
        (lambda: sp.plan(BLOCKS.with_halo(1), BLOCKS), "has ghost cells"),
        (lambda: sp.plan(sp.Layout(SHAPE, BLOCKS.mesh, "P(max)"), BLOCKS).adjoint(), "not linear"),
    ],
)
def test_bad_input_is_refused(build, cause):
    with pytest.raises(sp.ShardplanError, match=cause):
        build()


@pytest.mark.parametrize(
    "layout",
    [
        sp.Layout(SHAPE, sp.Mesh((1,)), "R").with_halo(1, periodic=True),
        sp.Layout.from_indices(SHAPE, {0: [0, 2]}),
        sp.Layout.from_boxes(SHAPE, {0: [((0, 0), (2, 6))]}, strict=False),
    ],
    ids=str,
)
def test_ghost_cells_and_gaps_are_not_saved(layout, tmp_path):
    src = {"w": (np.ones(layout.local_shape(0)), layout)}
    for end in (src, sp.converted(src, lambda own: {"w": own["w"].T})):
        for call in (sp.digest, lambda end: sp.save(tmp_path / "saved", end)):
            with pytest.raises(sp.ShardplanError, match=r"only a target may|No rank holds"):
                call(end)


@pytest.mark.parametrize("source", ["C(1,2)", "C(1,1)", "S(1)"])
def test_an_adjoint_sums_repeated_rows_into_a_shard_of_several_pieces(source):
    spread = sp.Layout((1, 5), sp.Mesh((2,)), source)
    twice = sp.Layout.from_indices((1, 5), {1: [0, 0]})
    rows = np.array([[1.0, 2, 3, 4, 5], [10, 20, 30, 40, 50]])
    sums = sp.simulate(sp.plan(spread, twice, float).adjoint(), {1: rows})
    owners = {"C(1,2)": [0, 0, 1, 1, 0], "C(1,1)": [0, 1, 0, 1, 0], "S(1)": [0, 0, 0, 1, 1]}[source]
    for rank, own in sums.items():
        assert own[0].tolist() == rows.sum(0)[np.array(owners) == rank].tolist()
