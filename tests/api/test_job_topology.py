"""A running job is planned for its own hosts and backend, and told of groups that it lacks."""

import os
import warnings
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

import shardplan as sp
from shardplan.job_topology import job_topology

from backend_calls import recording
from workers import device_mesh

H100 = sp.Topology.preset("h100")


def topology_of_a_transfer(rank, hosts, given):
    rows, whole = (sp.Layout((8, 4), sp.Mesh((8,)), text) for text in ("S(0)", "R"))
    full, out = torch.arange(32.0).view(8, 4), torch.zeros(8, 4)
    with patch("socket.gethostname", lambda: hosts[rank]):
        ends = {"w": (full[rank : rank + 1], rows)}, {"w": (out, whole)}
        transfer = sp.Transfer(*ends, topology=given)
    transfer.run(check=True)
    assert torch.equal(out, full)
    topology = transfer.plan.topology
    return topology.ranks_per_node, topology.nodes, topology.nccl is not None


@pytest.mark.parametrize(
    ("hosts", "given", "nodes"),
    [
        ("aaaaaaaa", None, (None, None)),
        ("aaaabbbb", None, (4, None)),
        ("babababc", None, (None, (0, 1, 0, 1, 0, 1, 0, 2))),
        ("aaaabbbb", sp.Topology(), (None, None)),
        ("aaaabbbb", H100, (8, None)),
    ],
)
def test_a_transfer_learns_its_hosts_and_backend(workers, nccl_path_workers, hosts, given, nodes):
    assert workers.run(topology_of_a_transfer, hosts, given) == [(*nodes, False)] * 8
    assert nccl_path_workers.run(topology_of_a_transfer, hosts, given) == [(*nodes, True)] * 8


def calls_under_torchrun(rank, sizes):
    """Go to a new mesh of the same ranks, from a half on each four of them."""
    mesh, full = device_mesh((2, 4)), torch.arange(2.0**20)
    x = DTensor.from_local(full.chunk(2)[rank // 4], mesh, [Shard(0), Replicate()])
    agent = int(rank >= sizes[0])
    told = {"WORLD_SIZE": 8, "GROUP_WORLD_SIZE": len(sizes), "LOCAL_WORLD_SIZE": sizes[agent]}
    with patch.dict(os.environ, {name: str(value) for name, value in told.items()}):
        sp.clear_caches()  # a real job's variables never change
        sp.redistribute(x, device_mesh((8,)), "R")
        with recording() as calls:
            assert torch.equal(sp.redistribute(x, device_mesh((8,)), "R").to_local(), full)
    return [(call.name, len(call.group)) for call in calls]


def test_redistribute_uses_what_the_launcher_tells_all_ranks_alike(nccl_path_workers):
    assert nccl_path_workers.run(calls_under_torchrun, [8]) == [[("all_gather", 2)]] * 8
    apart = nccl_path_workers.run(calls_under_torchrun, [4, 4])
    assert apart == [apart[0]] * 8 and apart[0] != [("all_gather", 2)]
    assert nccl_path_workers.run(calls_under_torchrun, [5, 3]) == apart


@pytest.mark.parametrize(
    ("told", "ranks_per_node"),
    [
        ({}, None),
        ({"SLURM_STEP_NUM_TASKS": "16", "SLURM_STEP_NUM_NODES": "2"}, 8),
        ({"WORLD_SIZE": "16", "GROUP_WORLD_SIZE": "4", "SLURM_STEP_NUM_NODES": "2"}, 4),
        # The launcher started only a part of this world.
        ({"WORLD_SIZE": "8", "GROUP_WORLD_SIZE": "2"}, None),
        ({"WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8"}, None),
        ({"WORLD_SIZE": "16", "GROUP_WORLD_SIZE": "two"}, None),
    ],
)
def test_launchers(told, ranks_per_node):
    with patch.dict(os.environ, told, clear=True):
        on_gloo, on_nccl = (job_topology(SimpleNamespace(size=16), own) for own in (False, True))
    assert on_gloo == (ranks_per_node and sp.Topology(ranks_per_node=ranks_per_node))
    assert (on_nccl.ranks_per_node, on_nccl.nccl.world_size) == (ranks_per_node or 8, 16)


def warnings_of_runs(rank, with_mesh, src):
    """Three runs of two plans, on groups that no other test uses."""
    ranks = [7, 0, 5, 2, 1, 6, 3, 4]
    group = (
        torch.distributed.DeviceMesh("cpu", torch.tensor(ranks).view(2, 4)) if with_mesh else None
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (8, 8, 16):
            ends = (sp.Layout((rows,), sp.Mesh((2, 4), ranks=ranks), text) for text in (src, "R,R"))
            plan = sp.plan(*ends, topology=H100)
            sp.execute(
                plan, torch.ones(plan.tensors[0].source.layout.local_shape(rank)), group=group
            )
    return [str(one.message) for one in caught]


def test_execute_warns_once_of_a_missing_group(workers, nccl_path_workers):
    assert workers.run(warnings_of_runs, False, "R,S(0)") == [[]] * 8
    assert nccl_path_workers.run(warnings_of_runs, True, "R,S(0)") == [[]] * 8
    # No group would help, as NCCL's own maximum loses NaN.
    assert nccl_path_workers.run(warnings_of_runs, False, "P(max),R") == [[]] * 8
    for (message,) in nccl_path_workers.run(warnings_of_runs, False, "R,S(0)"):
        assert "not as one all_gather" in message and "[0, 2, 5, 7]" in message
