"""PhysicsNeMo's ShardTensor, in and out. `make test-physicsnemo` installs it and runs these."""

import importlib.util
import itertools

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import shardplan as sp

from dtensors import holds, mesh_of, random

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("physicsnemo"), reason="run 'make test-physicsnemo'"
)
SIZES = [5, 1, 2, 6]
FULL = random(0, (14, 9))


def shard_tensor_class():
    from physicsnemo.domain_parallel import ShardTensor

    return ShardTensor


def uneven(rank):
    return shard_tensor_class().from_local(
        FULL.split(SIZES)[rank].clone(), mesh_of((4,)), [Shard(0)]
    )


def round_trips(rank):
    mesh, cls = mesh_of((4,)), shard_tensor_class()
    if rank >= 4:
        return
    x = uneven(rank)
    assert sp.Layout.of(x) == sp.Layout((14, 9), sp.Mesh((4,)), "S(0,sizes=[5,1,2,6])")
    for placements, expected in [
        ([Shard(1)], FULL.split([3, 3, 3, 0], 1)),
        ([Replicate()], [FULL] * 4),
        ([Shard(0)], FULL.split(SIZES)),
        ("B(0)", FULL.split([4, 4, 3, 3])),
        ("S(1,sizes=[1,2,3,3])", FULL.split([1, 2, 3, 3], 1)),
    ]:
        y = sp.redistribute(x, mesh, placements)
        assert type(y) is cls and torch.equal(y.to_local(), expected[rank])
        # PhysicsNeMo's own code must be able to work with the result.
        assert torch.equal((y * 2).full_tensor(), FULL * 2)
        back = sp.redistribute(y, mesh, f"S(0,sizes={SIZES})")
        assert torch.equal(back.to_local(), x.to_local()) and back.offsets() == x.offsets()
    plain = sp.redistribute(x, mesh, [Shard(0)], into=DTensor)
    assert type(plain) is DTensor and holds(plain, FULL)
    assert torch.equal(sp.redistribute(plain, mesh, "B(1)", into=cls).full_tensor(), FULL)
    with pytest.raises(sp.ShardplanError, match="ShardTensor cannot describe"):
        sp.redistribute(x, mesh, "Z(0)")


def gradients(rank):
    mesh, cls = mesh_of((4,)), shard_tensor_class()
    if rank >= 4:
        return
    local = FULL.split(SIZES)[rank].clone().requires_grad_()
    y = sp.redistribute(cls.from_local(local, mesh, [Shard(0)]), mesh, "B(1)")
    (y.to_local() ** 2).sum().backward()
    assert torch.equal(local.grad, 2 * local)


def on_two_axes(rank):
    grid, cls, _ = mesh_of((2, 2)), shard_tensor_class(), mesh_of((4,))
    if rank >= 4:
        return
    x = sp.distribute(
        FULL if rank == 0 else None, grid, "S(0,sizes=[11,3]),S(1,sizes=[2,7])", into=cls
    )
    row, column = divmod(rank, 2)
    assert torch.equal(x.to_local(), FULL.split([11, 3])[row].split([2, 7], 1)[column])
    assert torch.equal(x.full_tensor(), FULL)
    kept = sp.redistribute(x, grid, [Replicate(), Shard(0)])
    assert torch.equal(kept.to_local(), FULL.split([11, 3])[column])
    nested = cls.from_local(FULL.split(SIZES)[rank].clone(), grid, [Shard(0), Shard(0)])
    assert torch.equal(sp.redistribute(nested, mesh_of((4,)), "S(0)").to_local(), nested.to_local())
    again = sp.redistribute(sp.redistribute(nested, mesh_of((4,)), "S(0)"), grid, "S(0),S(0)")
    assert torch.equal(again.to_local(), nested.to_local())
    pending = cls.from_local(FULL.split([11, 3])[column] / 2, grid, [Partial(), Shard(0)])
    for source, dim in itertools.product((nested, pending), (0, 1)):
        assert holds(sp.redistribute(source, grid, [Shard(dim), Shard(1)], into=DTensor), FULL)


def to_other_ranks(rank):
    here, there = mesh_of((4,)), mesh_of((2,), (4, 5))
    if rank >= 6:
        return
    whole = DTensor.from_local(FULL, there, [Replicate()], shape=FULL.shape, stride=FULL.stride())
    x = sp.redistribute(whole, here, f"S(0,sizes={SIZES})", into=shard_tensor_class())
    y = sp.redistribute(x, there, "S(0,sizes=[13,1])")
    assert rank < 4 or torch.equal(y.to_local(), FULL.split([13, 1])[rank - 4])


@pytest.mark.parametrize("scenario", [round_trips, gradients, on_two_axes, to_other_ranks])
def test_on_every_rank(workers, scenario):
    assert workers.run(scenario) == [None] * 8
