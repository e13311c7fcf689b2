"""The largest float16 values survive the way to a partial average, and back."""

import numpy as np
import pytest

import shardplan as sp

from tiers import full

FOUR, GRID, ELSEWHERE = sp.Mesh((4,)), sp.Mesh((2, 2)), sp.Mesh((2,), ranks=[4, 5])
VALUES = np.array([60000, -60000, 20000, 4, 0, 8, 40000, -16], "float16")


def on(mesh, text):
    return sp.Layout((8,), mesh, text)


def shard(layout, rank, dtype):
    """A rank's part of VALUES. Each summand of a sum has a quarter."""
    (((lower,), (upper,)),) = layout.local_boxes(rank)
    return VALUES[lower:upper].astype(dtype) / (4 if str(layout) == "P(sum)" else 1)


@pytest.mark.parametrize("topology", [None, full(sp.Topology(ranks_per_node=2, nccl={}))])
@pytest.mark.parametrize("dtype", ["float16", full("float32")])
@pytest.mark.parametrize(
    ("src", "dst"),
    [
        (on(FOUR, "S(0)"), on(FOUR, "P(avg)")),
        (on(FOUR, "P"), on(FOUR, "P(avg)")),
        (on(FOUR, "P(max)"), on(ELSEWHERE, "P(avg)")),
        (on(FOUR, "R"), on(ELSEWHERE, "P(avg)")),
        (on(sp.Mesh((3,)), "P(avg)"), on(ELSEWHERE, "P(avg)")),
        (on(FOUR, "P(avg,weights=[5,1,1,1])"), on(FOUR, "P(avg,weights=[1,0,3,4])")),
        (on(GRID, "S(0),S(0)"), on(GRID, "P(avg),P")),
        (on(GRID, "P(avg),S(0)"), on(GRID, "S(0),P(avg)")),
        (sp.Layout.from_boxes((8,), {0: [((0,), (3,))], 5: [((3,), (8,))]}), on(FOUR, "P(avg)")),
    ],
    ids=str,
)
def test_a_float16_average_does_not_overflow(src, dst, dtype, topology):
    shards = {rank: shard(src, rank, dtype) for rank in src.ranks}
    summands = sp.simulate(sp.plan(src, dst, (dtype, "float16"), topology), shards)
    back = sp.plan(dst, on(FOUR, "R"), "float16", topology)
    got = sp.simulate(back, {rank: summands[rank] for rank in dst.ranks})
    np.testing.assert_allclose(got[0], VALUES, rtol=2e-3)


def test_a_job_and_the_command_gather_for_a_float16_average(command, tmp_path):
    move = "--shape 8 --mesh 4 --src S0 --dst 'P(avg)' --dtype float16"
    assert command(f"plan {move} --explain -o p.json")[0] == command(f"compare {move}")[0] == 0
    ends = on(FOUR, "S(0)"), on(FOUR, "P(avg)")
    shards = {rank: shard(ends[0], rank, "float16") for rank in range(4)}
    saved = sp.Plan.from_json((tmp_path / "p.json").read_text())
    assert sp.simulate(saved, shards)[1].tolist() == VALUES.tolist()
    job = sp.Job({"a": ends, "b": ends}, dict.fromkeys("ab", ("float16", "float16")))
    got = sp.simulate(job.plan(), {rank: {"a": x, "b": x} for rank, x in shards.items()})
    assert got[1]["b"].tolist() == VALUES.tolist()
