"""What only MPI has, and nvmath's objects on both transports."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import shardplan as sp
from shardplan.executor.runtime.communicator import Communicator

from cases import plan_of, problem_of
from four import Four
from launchers import mpiexec
from on_backends import run_plan
from oracle import check_values
from strategies import sides_of

ROOT = Path(__file__).parents[2]
FULL = np.arange(9 * 6 * 5.0).reshape(9, 6, 5)


def test_the_fft_example_needs_no_torch():
    done = mpiexec(4, ROOT / "examples" / "fft.py")
    assert done.stdout == "Equal to numpy.fft.fftn on 4 ranks; torch loaded: False.\n", done.stderr


@pytest.mark.full
def test_the_command_under_mpiexec(tmp_path):
    calibrate = ("-m", "shardplan", "calibrate")
    assert mpiexec(2, *calibrate, cwd=tmp_path).stdout.count("Wrote topology.toml") == 1
    assert "2 ranks over MPI" in sp.Topology.load(tmp_path / "topology.toml").note
    again = mpiexec(2, *calibrate, cwd=tmp_path)
    assert again.returncode == 2 and "add --force" in again.stderr
    line = (
        "-m shardplan run --json --shape 9,7 --mesh 2 --src S(0) --dst P --topology topology.toml"
    )
    outcome = json.loads(mpiexec(3, *line.split(), cwd=tmp_path).stdout)
    assert [outcome[field] for field in ("backend", "checked_values", "wrong_values")] == [
        "MPI",
        126,
        0,
    ]


def spied_on(place, saved, inputs, most_bytes):
    from shardplan.executor.transports.mpi import Mpi

    transport = Mpi(place.group)
    transport.most_bytes, place = most_bytes, place._replace(group=Communicator(transport))
    run_plan(place, saved, inputs, False)
    transport.calls.clear()
    return run_plan(place, saved, inputs, False), [
        name for name, count in transport.calls.items() for _ in range(count)
    ]


@pytest.mark.parametrize(
    ("problem", "calls"),
    [
        (problem_of([9, 7], [4], "S(0)", "R"), ["Iallgatherv"]),
        (problem_of([9, 7], [4], "B(0)", "S(1)"), ["Ialltoallv"]),
        (problem_of([9, 7], [4], "P", "B(0)"), ["Irecv"] * 3 + ["Isend"] * 3),
        (problem_of([], [1], "R", "R", dst_mesh=[4]), ["Ibcast"]),
        # One message of 252 bytes, where a count may reach only 100.
        (problem_of([9, 7], [1], "R", "R", dst_ranks=[1]), ["Isend"] * 3),
    ],
)
def test_native_collectives_and_long_messages(mpi_workers, problem, calls):
    def move(inputs):
        saved = plan_of(problem, objective="bytes").to_json()
        results, used = zip(
            *Four(mpi_workers, "numpy").run(spied_on, saved, inputs, 100), strict=True
        )
        assert used[0] == calls
        return {rank: result for rank, result in enumerate(results) if result is not None}

    check_values(*sides_of(problem), problem["dtype"], move)


def on_a_split_communicator(place):
    from mpi4py import MPI

    half = place.group.Split(MPI.UNDEFINED if place.rank == 1 else 0, -place.rank)
    plan = plan_of(problem_of([3], [3], "S(0)", "R", "int64"))
    result = sp.execute(plan, np.array([place.rank]), group=half)
    return None if result is None else result.tolist()


def gradients(place):
    local = torch.ones(2, requires_grad=True)
    whole = sp.execute(plan_of(problem_of([8], [4], "S(0)", "R")), local)
    (whole * torch.arange(8) * place.rank).sum().backward()
    return local.grad.tolist()


def packed_floats(place):
    bits = torch.arange(64, dtype=torch.uint8).view(8, 8)
    plan = plan_of(problem_of([8, 8], [4], "S(1)", "S(0)", "float4_e2m1fn_x2"))
    result = sp.execute(plan, bits.view(torch.float4_e2m1fn_x2).chunk(4, 1)[place.rank])
    return torch.equal(result.view(torch.uint8), bits.chunk(4)[place.rank])


def test_a_dtype_that_numpy_lacks(mpi_workers):
    assert Four(mpi_workers, "cpu").run(packed_floats) == [True] * 4


def test_communicators_and_gradients(mpi_workers):
    four = Four(mpi_workers, "numpy")
    assert four.run(on_a_split_communicator) == [[3, 2, 0], None, [3, 2, 0], [3, 2, 0]]
    assert four.run(gradients) == [[12 * rank, 12 * rank + 6] for rank in range(4)]


def with_nvmath(place):
    from nvmath.distributed.distribution import Box, Slab
    from nvmath.distributed.process_group import MPIProcessGroup, TorchProcessGroup

    if isinstance(place.group, torch.distributed.ProcessGroup):
        group = TorchProcessGroup(device_id="cpu", torch_process_group=place.group)
    else:
        group = MPIProcessGroup(place.group)
    slab = np.asfortranarray(np.split(FULL, [3, 5, 7])[place.rank])
    y, z = divmod(place.rank, 2)
    box = Box((0, 3 * y, 2 * z), (9, 3 * y + 3, 2 + 3 * z))
    pencil, y_slab = FULL[tuple(map(slice, *box))], np.split(FULL, [2, 4, 5], 1)[place.rank]

    for target, stated, due in [
        (box, {}, pencil),
        (Slab.Y, {"local": slab}, y_slab),
        (Slab(1, ndim=3), {"shape": FULL.shape}, y_slab),
    ]:
        plan = sp.plan(*sp.layouts_from_boxes(Slab.X, target, group, **stated), slab.dtype)
        assert np.array_equal(sp.execute(plan, slab, group=group), due)
    out = np.zeros(pencil.shape, order="F")
    sp.Transfer({"u": (slab, Slab.X)}, {"u": (out, box)}, group).run()
    assert np.array_equal(out, pencil)
    assert sp.Layout(FULL.shape, sp.Mesh((4,)), Slab.X).local_shape(place.rank) == slab.shape
    assert sp.Layout.from_boxes((2,), {0: Box((0,), (1,)), 1: [Box((1,), (2,))]}).ranks == (0, 1)
    with pytest.raises(sp.ShardplanError, match=r"Rank 1 holds shape \(3, 6, 5\), but a slab"):
        sp.layouts_from_boxes(Slab.X, box, group, local=FULL[3 * place.rank :][:3])
    with pytest.raises(sp.ShardplanError, match="pass shape="):
        sp.layouts_from_boxes(Slab.X, Slab.Y, group)


@pytest.mark.parametrize("pool", ["workers", "mpi_workers"])
def test_nvmath_objects(request, pool):
    assert Four(request.getfixturevalue(pool), "numpy").run(with_nvmath) == [None] * 4


def particles_go_to_their_owners(place):
    """Rank `r` sends `(r + peer) % 3` rows to each peer, so some parts are empty."""
    rank, group, collectives = place.rank, place.group, sp.collectives

    def rows(sender, receiver):
        return np.full(((sender + receiver) % 3, 2), 10.0 * sender + receiver)

    sent, due = [rows(rank, peer) for peer in range(4)], [rows(peer, rank) for peer in range(4)]
    sizes = list(map(len, sent))
    got = collectives.all_to_all(np.concatenate(sent), sizes=sizes, group=group)
    assert np.array_equal(place.take(got), np.concatenate(due))
    got = collectives.all_to_all(np.concatenate(sent).T, 1, 1, sizes, group)
    assert np.array_equal(place.take(got), np.concatenate(due).T)
    record = np.dtype([("id", "i4"), ("x", "f8")])
    got = collectives.all_to_all(np.array([(rank, n) for n in range(4)], record), group=group)
    assert got.tolist() == [(peer, rank) for peer in range(4)]
    got = collectives.broadcast(None if rank else np.arange(3), group=group)
    assert place.take(got).tolist() == [0, 1, 2]
    with pytest.raises(sp.ShardplanError, match="sizes"):
        collectives.all_to_all(np.ones(4), sizes=[1, 1, 1, 1 + (rank == 2)], group=group)


def test_collectives_take_numpy_arrays(mpi_workers):
    Four(mpi_workers, "numpy").run(particles_go_to_their_owners)
