"""Topologies and their files."""

import os
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import shardplan as sp
from shardplan.cli import calibration
from shardplan.cli.torch_world import TorchWorld

from cases import plan_of, problem_of

TYPED = """\
# two small hosts
note = "café"
ranks_per_node = 2
nics_per_node = 1

[inter]
bandwidth = 12_000_000_000
latency = 2e-5
"""
MEANT = sp.Topology(note="café", ranks_per_node=2, nics_per_node=1, inter=sp.Link(1.2e10, 2e-5))


@pytest.mark.parametrize("name", ["cluster.toml", "cluster.JSON"])
@pytest.mark.parametrize(
    "topology",
    [
        sp.Topology.preset("A100"),
        sp.Topology(nodes=[0, 1, 0], note='"quoted"\n[intra]'),
        sp.Topology(),
        sp.Topology(nccl={}),
        sp.Topology(nccl={"launch": 1e-5, "world_size": 512}),
    ],
)
def test_files_round_trip(tmp_path, topology, name):
    topology.save(tmp_path / name)
    assert sp.Topology.load(tmp_path / name) == topology


@pytest.mark.parametrize("nccl", [None, {}])
def test_files_are_written_in_the_newest_version(tmp_path, nccl):
    sp.Topology(nccl=nccl).save(tmp_path / "t.toml")
    assert "format_version = 2\n" in (tmp_path / "t.toml").read_text()


@pytest.mark.parametrize("suffix", ["toml", "json"])
def test_saved_files_open_whole(suffix):
    assert sp.Topology.load(
        Path(__file__).parents[1] / "saved" / f"topology-1.{suffix}"
    ) == sp.Topology(
        note="two hosts",
        nodes=[0, 1, 0, 1],
        nics_per_node=1,
        copy_bandwidth=4e9,
        intra=sp.Link(1e9, 1e-3, 5e-5),
        inter=sp.Link(1e8, 2e-3, 2e-5),
    )


@pytest.mark.parametrize("suffix", ["toml", "json"])
def test_saved_files_of_version_2_open_whole(suffix):
    found = sp.Topology.load(Path(__file__).parents[1] / "saved" / f"topology-2.{suffix}")
    assert (found.note, found.ranks_per_node, found.inter) == ("two hosts", 2, sp.Link(1e8, 2e-3))
    assert (found.nccl.launch, found.nccl.channels, found.nccl.world_size) == (1e-5, 16, 8)


@pytest.mark.parametrize(
    "content", [TYPED.encode(), TYPED.replace("\n", "\r\n").encode("utf-8-sig")]
)
def test_files_as_people_type_them(tmp_path, content):
    (tmp_path / "t.toml").write_bytes(content)
    assert sp.Topology.load(tmp_path / "t.toml") == MEANT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (TYPED.replace("ranks_per_node", "rank_per_node"), "unknown field 'rank_per_node'"),
        (TYPED.replace("latency", "latancy"), "unknown field 'inter.latancy'"),
        (TYPED.replace("latency = 2e-5", ""), "lacks 'inter.latency'"),
        (TYPED.replace("12_000_000_000", '"12 GB/s"'), "'12 GB/s'.*bytes a second"),
        (TYPED.replace("12_000_000_000", "12 GB/s"), "not valid TOML.*line 7"),
        (TYPED.replace("2e-5", "-1"), "latency is -1"),
        (TYPED.replace("2e-5", "nan"), "latency"),
        (TYPED.replace("= 2\n", "= 0\n"), "ranks_per_node is 0"),
        ("nodes = [0, 1]\n" + TYPED, "only one of them"),
        (TYPED.replace("ranks_per_node = 2", ""), "NICs but no nodes"),
        ("format_version = 7\n" + TYPED, "format version 7"),
        (TYPED + "[nccl]\nlunch = 1e-6", "unknown field 'nccl.lunch'"),
        (TYPED + "[nccl]\nlaunch = -1", "launch is -1"),
        (TYPED.encode("utf-16"), "UTF-8"),
    ],
)
def test_bad_files(tmp_path, content, message):
    (tmp_path / "t.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(sp.ShardplanError, match=f"t.toml.*{message}"):
        sp.Topology.load(tmp_path / "t.toml")


def test_a_node_map_must_cover_the_ranks():
    with pytest.raises(sp.ShardplanError, match="Rank 3 is on no node"):
        plan_of(problem_of([8], [4], "S(0)", "R"), topology=sp.Topology(nodes=[0, 1]))


@pytest.mark.parametrize(("nics", "seconds"), [(None, 1), (2, 2), (1, 4)])
def test_ranks_share_nics(nics, seconds):
    topology = sp.Topology(ranks_per_node=4, nics_per_node=nics, inter=sp.Link(1000, 0, 0))
    plan = plan_of(
        problem_of([1000], [4], "S(0)", "S(0)", dst_ranks=[4, 5, 6, 7]), topology=topology
    )
    assert plan.cost.seconds == plan.floor.seconds == seconds
    assert plan.cost.bottleneck == "inter"


def calibrated(rank, nodes):
    with (
        patch.dict(os.environ, GROUP_RANK=str(nodes[rank])),
        patch.object(calibration, "_MOST_BYTES", 2**20),
    ):
        return calibration.calibrate(TorchWorld(torch.device("cpu")))


@pytest.mark.parametrize(
    ("hosts", "found"),
    [([0] * 4 + [1] * 4, (4, None)), ([7, 3, 7, 3, 7, 3, 7, 7], (None, (0, 1, 0, 1, 0, 1, 0, 0)))],
)
def test_calibration_finds_the_nodes_and_measures_both_links(workers, hosts, found):
    topology, *others = workers.run(calibrated, hosts)
    assert others == [topology] * 7
    assert (topology.ranks_per_node, topology.nodes) == found
    assert 1 <= topology.nics_per_node <= 4 and topology.inter != sp.Topology().inter
    assert topology.nccl is None
