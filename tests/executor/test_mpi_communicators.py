"""shardplan keeps out of the way of a program's own messages and communicators."""

import gc
import json
import os
import subprocess
import sys
import weakref
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

import shardplan as sp
from shardplan.executor import Communicator, member_of
from shardplan.executor.arrays.numpy import Numpy

from cases import plan_of, problem_of
from four import Four
from launchers import mpiexec
from on_backends import run_plan
from oracle import check_values
from strategies import sides_of

ROOT = Path(__file__).parents[2]
WHOLE = np.arange(144.0).reshape(12, 12)


@pytest.fixture
def four(mpi_workers):
    return Four(mpi_workers, "numpy")


def transpose(comm, ranks, **options):
    """Transpose among some ranks. The others do not call."""
    if comm.rank in ranks:
        ends = (sp.Layout((12, 12), sp.Mesh([len(ranks)], ranks=ranks), f"S({d})") for d in (0, 1))
        held, wanted = (np.split(WHOLE, len(ranks), d)[ranks.index(comm.rank)] for d in (0, 1))
        result = sp.execute(sp.plan(*ends, float), held, group=comm, **options)
        assert np.array_equal(result, wanted)


def under_a_wildcard_receive(place):
    comm, got = place.group.Dup(), np.zeros(999)
    receive = comm.Irecv(got)
    for ranks in ([0, 1], [1, 2], [3, 0, 1], [0, 1], [0, 3], [0, 1, 2, 3], [1, 2], [2, 3]):
        transpose(comm, ranks)
    comm.Send(np.full(999, 7.0), (comm.rank + 1) % 4)
    receive.Wait()
    comm.Free()
    return set(got.tolist())


def test_a_wildcard_receive_catches_nothing_of_ours_whoever_takes_part(four):
    assert four.run(under_a_wildcard_receive) == [{7.0}] * 4


def between_halos(place):
    comm = place.group
    for tag in (0, 1, 2, 32765, 32766, 32767):
        sending, halo = comm.Isend(np.full(36, -1.0), comm.rank ^ 1, tag), np.zeros(36)
        transpose(comm, [comm.rank & 2, comm.rank | 1], check=True)
        comm.Recv(halo, comm.rank ^ 1, tag)
        sending.Wait()
        assert (halo == -1).all()


def test_a_halo_of_any_tag_stays_apart(four):
    four.run(between_halos)


def after_freeing(place):
    used, unused = place.group.Dup(), place.group.Dup()
    ends = [sp.Layout((12, 12), sp.Mesh([4]), f"S({dim})") for dim in (0, 1)]
    rows, out = np.split(WHOLE, 4)[place.rank], np.zeros((12, 3))
    transfer = sp.Transfer({"u": (rows, ends[0])}, {"u": (out, ends[1])}, used)
    ours = member_of(used).transport.comms.whole
    assert ours and ours != used
    used.Free()
    unused.Free()
    assert not ours
    for call in (
        transfer.run,
        lambda: sp.execute(sp.plan(*ends, float), rows, group=used),
        lambda: sp.execute(sp.plan(*ends, float), rows, out, unused),
    ):
        with pytest.raises(sp.ShardplanError, match="freed"):
            call()


def test_a_freed_communicator_is_refused_and_ours_goes_with_it(four):
    four.run(after_freeing)


def freed_during_a_run(place, progress):
    comm = place.group.Dup()
    member_of(comm).transport.progress = progress
    problem = problem_of([256, 256], [2, 2], "P,S(0)", "S(1),R", "float64")
    plan = plan_of(problem, memory_limit="64KiB")
    assert plan.steps[0].rounds > 2
    handle = sp.execute(plan, np.ones((128, 256)), group=comm, async_op=True)
    comm.Free()
    return set(handle.wait().flat)


@pytest.mark.parametrize("progress", ["in a thread", "when called"])
def test_freeing_a_communicator_finishes_its_runs(four, progress):
    assert four.run(freed_during_a_run, progress) == [{2}] * 4


def failing_at_first(place):
    comm = place.group.Dup()
    if comm.rank < 3:
        with pytest.raises(sp.ShardplanError, match="has shape"):
            plan = plan_of(problem_of([6], [3], "S(0)", "R"))
            sp.execute(plan, np.zeros(9), group=comm, check=False)
    with pytest.raises(sp.ShardplanError, match="is not a Plan"):
        sp.execute(None, None, group=comm)
    transpose(comm, [0, 1, 2, 3])
    comm.Free()


def test_a_first_call_that_fails_everywhere_does_no_harm(four):
    four.run(failing_at_first)


def with_small_counts(place):
    from shardplan.executor.transports.mpi import Mpi

    transport = Mpi(place.group)
    transport.capabilities = replace(transport.capabilities, most_bytes=1000)
    group, used = Communicator(transport), []
    # In the third plan, only rank 3's shard is too large.
    for sizes, gap in (([1, 2, 3, 4], 1), ([10, 20, 30, 40], 1), ([1, 1, 1, 20], 1), ([1] * 4, 99)):
        whole = np.arange(8.0 * sum(sizes)).reshape(-1, 8)
        plan = plan_of(problem_of(whole.shape, [4], f"S(0,sizes={sizes})", "S(1)", "float64"))
        rows = np.split(whole, np.cumsum(sizes))[place.rank]
        out = np.zeros((len(whole), 2 * gap))[:, :2]
        sp.execute(plan, rows, out, group, check=False)
        assert np.array_equal(out, np.split(whole, 4, 1)[place.rank])
        used.append(transport.calls.pop("Ialltoallv", 0))
    transport.close()
    return used


def test_collectives_are_used_only_where_every_ranks_counts_fit(four):
    assert four.run(with_small_counts) == [[1, 0, 0, 1]] * 4


def as_if_on_a_device(place, saved, inputs, direct):
    """The code for GPUs, on host tensors. Rank 3 has the host's transport."""
    from shardplan.executor.transports.mpi import Mpi, reads_memory_of
    from shardplan.executor.transports.mpi_device import MpiOnDevice

    assert not reads_memory_of(torch.device("cuda"))  # neither MPI's wheel is CUDA-aware
    host = Mpi(place.group)
    assert host.on(torch.device("meta")).device.type == "meta"
    if place.rank < 3:
        host.on = lambda device: MpiOnDevice(host, torch.device("cpu"), direct=direct)
    place = place._replace(group=Communicator(host), kind="cpu")
    result = run_plan(place, saved, inputs, False)
    host.close()
    return result, set(host.calls)


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize(
    ("problem", "call"),
    [
        (problem_of([9, 7], [4], "B(0)", "R"), "Iallgatherv"),
        (problem_of([9, 7], [4], "B(0)", "S(1)", "bfloat16"), "Ialltoallv"),
        (problem_of([9, 7], [1], "R", "R", dst_mesh=[4]), "Ibcast"),
        (problem_of([9, 7], [2, 2], "P,S(0)", "S(1),R"), "Isend"),
    ],
)
def test_device_memory_goes_straight_or_through_the_host(four, problem, call, direct):
    def move(inputs):
        saved = plan_of(problem, objective="bytes").to_json()
        results, used = zip(*four.run(as_if_on_a_device, saved, inputs, direct), strict=True)
        assert call in used[0]
        return dict(enumerate(results))

    check_values(*sides_of(problem), problem["dtype"], move)


def again_and_again(place):
    plan = plan_of(problem_of([12, 12], [4], "S(0)", "S(1)", "float64"))
    memory, out = np.zeros(36), np.zeros((12, 3))
    for step, order in enumerate("CCCFFCC"):
        rows = memory.reshape((3, 12), order=order)
        rows[...] = np.split(WHOLE, 4)[place.rank] + step
        with patch.object(Numpy, "view", autospec=True, side_effect=Numpy.view) as viewed:
            assert sp.execute(plan, rows, out) is out
        assert not viewed.called or step < 6
        assert np.array_equal(out, np.split(WHOLE, 4, 1)[place.rank] + step)
    with pytest.raises(sp.ShardplanError, match="has dtype int64"):
        sp.execute(plan, rows.view("int64"), out)
    sp.execute(plan, rows, out, async_op=place.rank == 1)  # its handle is dropped
    sp.execute(plan, rows, out)
    out.flags.writeable = False
    with pytest.raises(sp.ShardplanError, match="read-only"):
        sp.execute(plan, rows, out)
    transpose(place.group, [0, 1, 2, 3])  # ranks confirm that it failed for all
    alive = weakref.ref(memory), weakref.ref(out)
    del memory, rows, out, viewed
    gc.collect()
    return [one() for one in alive]


def test_arrays_that_are_passed_again_are_read_anew_and_not_kept(four):
    assert four.run(again_and_again) == [[None, None]] * 4


ONLY_PMIX = """
import os, sys
from mpi4py import MPI
for name in [name for name in os.environ if name.startswith(("PMI_", "OMPI_COMM_WORLD"))]:
    del os.environ[name]
os.environ["PMIX_RANK"] = str(MPI.COMM_WORLD.rank)
sys.argv[1:] = "run --json --shape 9,7 --mesh 2 --src S(0) --dst S(1)".split()
from shardplan.cli import main
try:
    main()
finally:
    MPI.Finalize()
"""


@pytest.mark.full
def test_the_command_under_a_launcher_that_sets_only_pmix_rank():
    done = mpiexec(2, "-c", ONLY_PMIX)
    outcome = json.loads(done.stdout)
    assert (outcome["backend"], outcome["wrong_values"], done.returncode) == ("MPI", 0, 0)


@pytest.mark.full
def test_a_lone_process_with_pmix_rank_starts_no_mpi():
    line = [
        "-m",
        "shardplan",
        "run",
        "--json",
        "--shape",
        "4",
        "--mesh",
        "1",
        "--src",
        "S(0)",
        "--dst",
        "R",
    ]
    told = {"PMIX_RANK": "0", "PMIX_NAMESPACE": "slurm", "SLURM_STEP_NUM_TASKS": "1"}
    printed = subprocess.check_output([sys.executable, *line], env=os.environ | told, timeout=120)
    assert json.loads(printed)["backend"] == "gloo"


@pytest.mark.full
def test_the_stencil_example():
    done = mpiexec(4, ROOT / "examples" / "stencil.py")
    assert done.stdout == "Equal to one process after 20 steps on 4 ranks.\n", done.stderr
