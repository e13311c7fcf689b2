"""Lost peers, interrupted commands, long runs and damaged input."""

import copy
import gc
import json
import os
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import shardplan as sp
from shardplan.executor.runtime.communicator import Communicator
from shardplan.executor.transports.torch_distributed import TorchDistributed
from shardplan.ir.protocol import PROTOCOL

from cases import plan_of, problem_of
from programs import programs
from tiers import examples, full
from workers import Job, eventually

SAVED = Path(__file__).parents[1] / "saved"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def swap(columns=8):
    return plan_of(problem_of([8, columns], [2], "S(0)", "S(1)"))


def failure_of(call):
    local = torch.ones(4, 8)
    with pytest.raises(sp.ShardplanError) as caught:
        call(local)
    assert (local == 1).all()
    return str(caught.value)


def a_peer_never_calls(rank, check):
    group = dist.new_group([0, 1], timedelta(seconds=2))
    message = (
        failure_of(lambda local: sp.execute(swap(), local, group=group, check=check))
        if rank == 0
        else None
    )
    dist.barrier()
    return message


@pytest.mark.parametrize(("check", "where"), [(False, "step 1 (all_to_all)"), (None, "the check")])
def test_a_peer_that_never_calls(workers, check, where):
    message = workers.run(a_peer_never_calls, check)[0]
    assert message.startswith(f"Rank 0 lost a peer in {where}") and "2000ms" in message


def a_peer_dies(rank):
    sp.execute(swap(), torch.ones(4, 8))
    if rank == 1:
        threading.Timer(0.5, os._exit, [1]).start()
    return failure_of(lambda local: sp.execute(swap(), local)) if rank == 0 else None


def test_a_peer_that_dies():
    with Job(2) as doomed:
        assert doomed.run(a_peer_dies)[0].startswith("Rank 0 lost a peer in step 1 (all_to_all)")


def after_a_lost_peer(rank):
    group = dist.new_group([0, 1], timedelta(seconds=1))
    if rank == 0:
        start = partial(sp.execute, swap(), torch.ones(4, 8), None, group, True, False)
        first, second = start(), start()
        with pytest.raises(sp.ShardplanError, match="lost a peer"):
            first.wait()
        del second
    dist.barrier()
    assert rank > 1 or sp.execute(swap(), torch.ones(4, 8)).sum() == 32


def a_dropped_handle_on_a_rank_outside_the_next_plan(rank):
    plan, out = plan_of(problem_of([64], [4], "P", "R"), objective="bytes"), torch.zeros(64)
    if rank < 4:
        sp.execute(plan, torch.ones(64), out, async_op=True)
        sp.execute(swap(), torch.ones(4, 8) if rank < 2 else None)
    dist.barrier()
    assert rank > 3 or (out == 4).all()


def one_input_requires_grad(rank):
    if rank < 2:
        with pytest.raises(sp.ShardplanError, match="On rank 1: The input requires grad"):
            sp.execute(
                swap(), torch.ones(4, 8, requires_grad=rank == 1), torch.ones(8, 4), check=True
            )


class WithNcclToo(TorchDistributed):
    @staticmethod
    def backends_of(group):
        return {"cuda": "nccl", "cpu": "gloo"}


def host_tensors_on_a_group_with_nccl_too(rank):
    group = Communicator(WithNcclToo(dist.group.WORLD))
    assert rank > 1 or sp.execute(swap(), torch.ones(4, 8), group=group, check=True).sum() == 32
    assert set(group.transport.calls) <= {"send", "recv"}


def another_protocol(rank):
    protocol = "99" if rank == 1 else PROTOCOL
    with patch("shardplan.executor.runtime.handshake.PROTOCOL", protocol):
        if rank < 2:
            with pytest.raises(sp.ShardplanError, match=r"Rank 1 speaks protocol 99.*same release"):
                sp.execute(swap(), torch.ones(4, 8), check=True)


def dropped_plans_are_let_go(rank):
    layouts = [sp.Layout((8, 8), sp.Mesh((8,)), text) for text in ("S(0)", "S(1)")]
    sides = [{"w": (torch.ones(end.local_shape(rank)), end)} for end in layouts]
    transfer = sp.Transfer(*sides)
    transfer.start().wait()
    alive = [weakref.ref(one) for one in (transfer.plan, *transfer.plan.steps)]
    del transfer
    gc.collect()
    assert [one() for one in alive] == [None, None]


@pytest.mark.parametrize(
    "scenario",
    [
        after_a_lost_peer,
        a_dropped_handle_on_a_rank_outside_the_next_plan,
        one_input_requires_grad,
        host_tensors_on_a_group_with_nccl_too,
        another_protocol,
        dropped_plans_are_let_go,
    ],
)
def test_on_every_rank(workers, scenario):
    assert workers.run(scenario) == [None] * 8


def checks_made(rank):
    """A run of this plan is one message each way, and so is a check."""
    plan, counts, group = swap(246), [], Communicator(TorchDistributed(dist.group.WORLD))
    for check in (False, None, None, "evicted", True, None):
        if check == "evicted" and rank == 1:
            plan = sp.Plan.from_json(plan.to_json())
        local = torch.ones(4, 246) if rank < 2 else None
        sp.execute(plan, local, group=group, check=None if check == "evicted" else check)
        counts.append(group.transport.calls.pop("send", 0) - 1)
    return counts


def test_ranks_check_once_whatever_their_caches_drop(workers):
    assert workers.run(checks_made)[:2] == [[0, 1, 0, 0, 1, 0]] * 2


def a_destroyed_group_is_let_go(rank):
    group = dist.new_group()
    alive = weakref.ref(group)
    handle = sp.execute(swap(), torch.ones(4, 8) if rank < 2 else None, group=group, async_op=True)
    if handle:
        handle.wait()
    dist.barrier()
    dist.destroy_process_group(group)
    del group
    return alive() is None


def test_no_run_keeps_its_group_alive(workers):
    assert all(workers.run(a_destroyed_group_is_let_go))


def soak(rank):
    def usage():
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return (
            pages * os.sysconf("SC_PAGE_SIZE"),
            sys.getallocatedblocks(),
            len(os.listdir("/proc/self/fd")),
        )

    if rank >= 2:
        return None
    plan, local = swap(512), torch.ones(4, 512)
    for number in range(-500, 10_000):
        if number == 0:
            before = usage()
        # Some are checked, and some handles are dropped.
        sp.execute(plan, local, async_op=number % 3 == 1, check=number % 100 == 0)
    return [late - early for early, late in zip(before, usage(), strict=True)]


@pytest.mark.full
@on_linux
def test_ten_thousand_calls_leave_memory_and_descriptors_flat(workers):
    for resident, objects, descriptors in workers.run(soak)[:2]:
        assert resident < 2**20 and objects < 1000 and descriptors == 0


def in_session(leader):
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, _, session = stat.read_text().rpartition(")")[2].split()[:4]
            found += [int(stat.parent.name)] * (int(session) == leader and state != "Z")
    return found


@on_linux
@pytest.mark.parametrize(
    ("send", "number"), [(os.killpg, signal.SIGINT), full(os.kill, signal.SIGKILL)]
)
def test_an_interrupted_run_leaves_no_process(send, number):
    line = "-m shardplan run --shape 4096,4096 --mesh 3 --src P --dst R"
    command = subprocess.Popen(
        [sys.executable, *line.split()],
        start_new_session=True,
        stdout=subprocess.DEVNULL,
        # A shell's background job ignores Ctrl-C, and its children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        # The command, two helpers of multiprocessing, and three ranks.
        eventually(lambda: len(in_session(command.pid)) >= 6)
        send(command.pid, number)
        assert command.wait(60) != 0
        eventually(lambda: not in_session(command.pid))
    finally:
        for process in in_session(command.pid):
            os.kill(process, signal.SIGKILL)


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path, link = tmp_path / "t.toml", tmp_path / "link.toml"
    sp.Topology(note="old").save(path)
    path.chmod(0o640)
    with (
        patch.object(os, "fsync", side_effect=OSError(28, "No space left")),
        pytest.raises(sp.ShardplanError, match="No space left"),
    ):
        sp.Topology(note="new").save(path)
    assert sp.Topology.load(path).note == "old" and os.listdir(tmp_path) == ["t.toml"]
    link.symlink_to(path)
    sp.Topology(note="new").save(link)
    assert sp.Topology.load(path).note == "new" and path.stat().st_mode & 0o777 == 0o640


def test_limits_refuse_before_memory_runs_out(tmp_path):
    with pytest.raises(sp.ShardplanError, match="above the limit"):
        sp.Mesh((4,), ranks=range(10**12))
    side = {"mesh": "m", "placements": "R"}
    tensors = [{"name": str(n), "shape": [n], "src": side, "dst": side} for n in range(10_000)]
    (tmp_path / "job.json").write_text(
        json.dumps({"meshes": {"m": {"shape": [2**17]}}, "tensors": tensors})
    )
    with (
        patch("shardplan.ir.serialize.MAX_SHARDS_IN_A_FILE", 2**20),
        pytest.raises(sp.ShardplanError, match="number of shards"),
    ):
        sp.Job.load(tmp_path / "job.json")
    plan = plan_of(
        problem_of([2**22, 2**12], [2**12], "S(0)", "S(1)"), objective="bytes", memory_limit="32KiB"
    )
    with pytest.raises(sp.ShardplanError, match="number of pieces that one rank moves"):
        next(programs(plan))


WORDS = [
    *"RSPBCZ()[],=-0129 ",
    "_S",
    "Shard",
    "sizes",
    "weights",
    "avg",
    "dim",
    "9" * 19,
    "\n",
    "٣",
]
JUNK = st.recursive(
    st.sampled_from([None, True, -1, 0, 1, 2, 3, 7, 2**31, 2**62, 10**30, 0.5, 1e308, float("nan")])
    | st.sampled_from(
        ["", "R", "P,P", "S(0)", "owners", "local", "int8", "source", "0-3", "\0", "\ud800"]
    ),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["kind", "0", "shape"]), inner)
    ),
    max_leaves=4,
)


@examples(600)
@given(st.lists(st.sampled_from(WORDS), max_size=14).map("".join) | st.text())
def test_any_notation_reads_back_or_is_refused(text):
    with suppress(sp.ShardplanError):
        layout = sp.Layout((9, 4), sp.Mesh((2,)), text)
        assert sp.Layout((9, 4), sp.Mesh((2,)), str(layout)) == layout


def places(value):
    for key in (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    ):
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("path", sorted(SAVED.glob("[pj]*.json")), ids=lambda path: path.name)
@examples(200)
@given(data=st.data())
def test_damaged_files_raise_only_our_errors(tmp_path_factory, path, data):
    content = json.loads(path.read_text())
    for _ in range(data.draw(st.integers(1, 2))):
        found = list(places(content))
        (parent, key), (other, its_key) = (
            found[data.draw(st.integers(0, len(found) - 1))] for _ in "ab"
        )
        parent[key] = data.draw(JUNK | st.just(copy.deepcopy(other[its_key])))
        if data.draw(st.integers(0, 9)) == 9:
            del parent[key]
    damaged = tmp_path_factory.getbasetemp() / path.name
    damaged.write_text(json.dumps(content))
    with suppress(sp.ShardplanError):
        if path.name.startswith("job"):
            assert sp.Job.load(damaged).tensors
        else:
            assert sp.study.per_rank(sp.Plan.from_json(damaged.read_bytes())).sent_bytes.min() >= 0
