"""One message above 2 GiB. `make test-large` runs this."""

import numpy as np
import pytest

import shardplan as sp

from four import Four

SIZE = 2**31 + 2**20 + 5


def pattern():
    return np.resize(np.arange(251, dtype="uint8"), SIZE)


def one_long_message(place, placements):
    """To one rank in a plain message, or as one part of a scatter over all four."""
    root = sp.Layout((SIZE,), sp.Mesh((1,)), "R")
    mesh = sp.Mesh((1,), ranks=[1]) if placements == "R" else sp.Mesh((4,))
    plan = sp.plan(root, sp.Layout((SIZE,), mesh, placements), "uint8", objective="bytes")
    result = sp.execute(plan, pattern() if place.rank == 0 else np.empty(0), group=place.group)
    if place.rank == 1:
        due = pattern()[: len(result)]
        return len(result) > 2**31 and np.array_equal(result, due)
    return None


@pytest.mark.parametrize("placements", ["R", f"S(0,sizes=[0,{SIZE - 2},1,1])"])
@pytest.mark.parametrize("pool", ["workers", "mpi_workers"])
def test_it_arrives_whole(request, pool, placements):
    assert Four(request.getfixturevalue(pool), "numpy").run(one_long_message, placements)[1]
