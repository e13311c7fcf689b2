"""DTensors that are built and checked by indexing a full tensor."""

import math
from functools import cache

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.placement_types import _StridedShard

from oracle import Side


@cache
def mesh_of(shape, ranks=None, names=None):
    grid = torch.tensor(ranks or range(math.prod(shape))).view(shape)
    return DeviceMesh("cpu", grid, mesh_dim_names=names)


def random(seed, shape):
    return torch.randint(-9, 9, shape, generator=torch.Generator().manual_seed(seed)).float()


def side_of(shape, mesh, placements):
    words = (
        f"_S({p.dim},{p.split_factor})" if isinstance(p, _StridedShard) else str(p)
        for p in placements
    )
    spec = {
        "mesh": mesh.shape,
        "ranks": mesh.mesh.flatten().tolist(),
        "placements": ",".join(words),
    }
    return Side(shape, spec)


def made(seed, shape, mesh, placements):
    """A DTensor built by indexing, and the full tensor that it stands for."""
    side = side_of(shape, mesh, placements)
    summands = {key: random(seed * 100 + n, shape) for n, key in enumerate(side.weights)}
    own = [s.of(summands[s.summand].numpy()) for s in side.shards if s.rank == dist.get_rank()]
    local = torch.tensor(own[0]) if own else torch.empty(0)
    full = sum(summands[key] * weight for key, weight in side.weights.items())
    return DTensor.from_local(local, mesh, placements, shape=full.shape, stride=full.stride()), full


def holds(tensor, full):
    """Whether this rank's shard of a tensor with no pending axis is right."""
    side = side_of(full.shape, tensor.device_mesh, tensor.placements)
    own = [s.of(full.numpy()) for s in side.shards if s.rank == dist.get_rank()]
    local = tensor.to_local().detach()
    return torch.allclose(local, torch.tensor(own[0]), atol=1e-5) if own else not local.numel()


def same(ours, theirs):
    assert (ours.placements, ours.dtype, ours.shape) == (
        theirs.placements,
        theirs.dtype,
        theirs.shape,
    )
    a, b = ours.to_local(), theirs.to_local()
    torch.testing.assert_close(a, b.view(a.shape) if not b.numel() else b)
