"""ScaLAPACK's descriptors and MPI's Cartesian grids, against the rules of those libraries."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardplan as sp

from tiers import examples

GRID = sp.Mesh((2, 3))
SIZES = st.tuples(st.integers(0, 20), st.integers(0, 20))
BLOCKS = st.tuples(st.integers(1, 25), st.integers(1, 4))


@examples(100)
@given(SIZES, BLOCKS, st.sampled_from([(2, 3), (1, 4), (3, 1), (1, 1)]), st.data())
def test_a_descriptor_deals_blocks_from_its_first_process(shape, blocks, sides, data):
    first = [data.draw(st.integers(0, side - 1)) for side in sides]
    grid = sp.Mesh(sides, ranks=data.draw(st.permutations(range(sides[0] * sides[1]))))
    layout = sp.Layout.from_descriptor([1, 7, *shape, *blocks, *first, 99], grid)
    for position, rank in enumerate(grid.ranks):
        by_dim = zip(shape, blocks, first, sides, divmod(position, sides[1]), strict=True)
        due = [  # ScaLAPACK's INDXG2P
            [index for index in range(extent) if (start + index // block) % side == own]
            for extent, block, start, side, own in by_dim
        ]
        assert [indices.tolist() for indices in layout.global_indices(rank)] == due
        rows = max(len(due[0]), 1)
        assert layout.descriptor(grid, 7, rank) == [1, 7, *shape, *blocks, *first, rows]


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: sp.Layout.from_descriptor([1, 0, 8, 8], GRID), "nine integers"),
        (lambda: sp.Layout.from_descriptor([1, 0, 8, 8, 2, 2, 2, 0, 4], GRID), "outside the grid"),
        (lambda: sp.Layout.from_descriptor([1, 0, 8, 8, 2, 2, 0, 0, 4], (2, 3)), "not a Mesh"),
        (lambda: sp.Layout((8, 8), GRID, "S(0),S(1)").descriptor(GRID, 0, 0), "Only a matrix"),
        (
            lambda: sp.Layout((8, 8), sp.Mesh((3, 2)), "C(0),C(1)").descriptor(GRID, 0, 0),
            "is not the process grid",
        ),
    ],
)
def test_bad_input_is_refused(build, cause):
    with pytest.raises(sp.ShardplanError, match=cause):
        build()


def test_a_mesh_takes_the_grid_of_a_cartesian_communicator():
    """The stencil example passes a real one."""
    assert sp.Mesh(SimpleNamespace(Get_topo=lambda: ([2, 3], [1, 0], [0, 2]))) == GRID
