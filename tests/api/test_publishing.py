"""Publisher and Subscriber: in one process, and as separate jobs that freeze, die and restart."""

import json
import logging
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Shard

import shardplan as sp
from shardplan.cli.trial import bytes_written
from shardplan.executor.readers.nixl import Agent
from shardplan.executor.readers.reader import ReceiveBuffer
from shardplan.transfer.publishing.connection import Client, Connection
from shardplan.transfer.publishing.messages import Endpoint, Offer, TensorGroup
from shardplan.transfer.publishing.readers import NixlReader, TcpReader
from shardplan.transfer.publishing.remote import PublisherSource, Session
from shardplan.transfer.publishing.versions import Versions
from shardplan.transfer.reads import _lower

from engines import Engine, in_blocks, weights
from tiers import full
from workers import Job, eventually

needs_nixl = pytest.mark.skipif(not find_spec("nixl"), reason="no NIXL")
on_both = pytest.mark.parametrize("transport", ["tcp", pytest.param("nixl", marks=needs_nixl)])
ONE, ANYWHERE = sp.Mesh((1,)), "127.0.0.1:0"
SHAPES = {"big": (512, 512), "odd": (33, 7), **{f"small{n}": (16,) for n in range(6)}}


def whole(tensors):
    return {name: (own, sp.Layout(own.shape, ONE, "R")) for name, own in tensors.items()}


def values(version):
    return {
        n: torch.arange(torch.Size(s).numel()).view(s) % 97 + 100.0 * version
        for n, s in SHAPES.items()
    }


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.fixture
def closing():
    with ExitStack() as stack:
        yield stack.enter_context


@contextmanager
def until_it_waits(seconds=0):
    """Leave once a publisher has kept a pull of this process waiting for more than `seconds`."""
    waited, ask = [], Client.ask

    def noting(client, kind, question):
        answer = ask(client, kind, question)
        if question.ask == "pin" and answer.state == "waiting":
            waited.append(question.seconds)
        return answer

    with patch.object(Client, "ask", noting):
        yield
        eventually(lambda: sum(waited) > seconds)


@on_both
@pytest.mark.parametrize("copy", [True, False])
def test_a_loader_pulls_versions(closing, transport, copy, caplog):
    live, engine, theirs = weights(0), Engine(1, 4), Engine(1, 4)
    publisher = closing(sp.Publisher(whole(live), ANYWHERE, copy=copy, transport=transport))
    subscriber = closing(
        sp.Subscriber(engine.load_weights, publisher.address, strict=False, memory_limit=600)
    )
    caplog.set_level(logging.INFO, "shardplan")
    for version in (1, 2, 3):
        for name, fresh in weights(version).items():
            live[name].copy_(fresh)
        assert publisher.publish() == version
        if copy:
            live["q"].zero_()
        with patch("shardplan.transfer.reads.plan_reads", side_effect=AssertionError):
            assert subscriber.pull() == version
        theirs.load_weights(weights(version).items())
        torch.testing.assert_close(engine.state_dict(), theirs.state_dict(), rtol=0, atol=0)
        publisher.retract()
    assert "Published version 3: " in caplog.text and "Pulled version 3: " in caplog.text
    assert "more than copy: norm" in subscriber.report()


def test_a_snapshot_is_cast_and_quantised(closing):
    live = {
        "a.weight": torch.randn(130, 200),
        "bias": torch.randn(4),
        "steps": torch.tensor(2**20 + 1),
    }
    due = {"bias": live["bias"].bfloat16(), "steps": live["steps"]}
    due["a.weight"], due["a.weight_scale_inv"] = in_blocks(
        live["a.weight"], (128, 128), torch.float8_e4m3fn
    )
    options = {"dtype": torch.bfloat16, "quantize": {"*.weight": sp.BlockScaled()}}
    publisher = closing(sp.Publisher(whole(live), ANYWHERE, **options))
    out = {name: torch.zeros_like(own) for name, own in due.items()}
    publisher.publish()
    closing(sp.Subscriber(whole(out), publisher.address)).pull()
    assert all(torch.equal(out[name].double(), due[name].double()) for name in due)


@on_both
def test_a_subscriber_may_start_first_and_outlives_its_publisher(closing, transport):
    address, out = free_address(), values(0)
    subscriber = closing(sp.Subscriber(whole(out), address, timeout=3))
    with ThreadPoolExecutor(1) as thread:
        for version, restart in ((7, 1), (4, 2)):
            pull = thread.submit(subscriber.pull)
            with sp.Publisher(whole(values(version)), address, transport=transport) as publisher:
                # The wait for a version has no timeout.
                with until_it_waits(seconds=3 if restart == 1 else 0):
                    assert not pull.done()
                publisher.publish()
                assert pull.result(30) == 1
                torch.testing.assert_close(out, values(version))
                with until_it_waits():
                    pull = thread.submit(subscriber.pull)
            with pytest.raises(sp.ShardplanError, match="destination is unchanged"):
                pull.result(30)
    with pytest.raises(sp.ShardplanError, match="No publisher answers"):
        sp.Subscriber(whole(out), address, timeout=0.2).pull()


@on_both
def test_a_stalled_pull_delays_a_lender_once_and_is_mended(closing, transport):
    live, out = values(1), values(0)
    publisher = closing(
        sp.Publisher(whole(live), ANYWHERE, copy=False, transport=transport, timeout=1)
    )
    subscriber = closing(sp.Subscriber(whole(out), publisher.address, memory_limit="1MiB"))
    publisher.publish()
    unpack, calls = ReceiveBuffer.unpack, []

    def stall(landing):
        if not calls:
            calls.append(publisher.retract())  # which would never return if it waited for this pull
            live["big"] += 100
        return unpack(landing)

    with (
        patch.object(ReceiveBuffer, "unpack", stall),
        pytest.raises(sp.ShardplanError, match="mix") as caught,
    ):
        subscriber.pull()
    assert caught.value.mixed and publisher.publish() == subscriber.pull() == 2
    torch.testing.assert_close(out, live)


@pytest.mark.parametrize(
    ("side", "options", "message"),
    [
        ("Publisher", {"address": "0.0.0.0:0"}, "pass a secret token="),
        ("Publisher", {"address": "29600"}, "is not host:port"),
        ("Publisher", {"copy": False, "dtype": "bfloat16"}, "leave out copy=False"),
        ("Publisher", {"quantize": {"*.w": sp.BlockScaled()}}, "matches none"),
        ("Publisher", {"dtype": torch.int8}, "is not a float"),
        ("Publisher", {"copy": False, "delta": True}, "made from snapshots"),
        ("Subscriber", {"transport": "nixl"}, "does not offer it"),
        ("Publisher", {"transport": "nccl"}, "transport 'nccl' is unknown"),
        (
            "Subscriber",
            {"dst": whole(dict.fromkeys(["small0", "small1"], torch.zeros(16)))},
            "tied",
        ),
        ("Subscriber", {"timeout": 0}, "seconds above 0"),
        ("Subscriber", {"token": None}, "token is wrong or missing"),
        ("Subscriber", {"token": "guess"}, "token is wrong or missing"),
        ("Subscriber", {"dst": whole({"odd": torch.zeros(33, 7)})}, "in no rank's dst"),
        ("Subscriber", {"dst": whole({"od": torch.zeros(33, 7)})}, r"did you mean odd\?"),
        ("Subscriber", {"dst": whole({"odd": torch.zeros(7, 33)})}, r"but its source \(33, 7\)"),
    ],
)
def test_mistakes_are_named(closing, side, options, message):
    given = {"src": whole(values(0)), "address": ANYWHERE}
    if side == "Subscriber":
        publisher = closing(sp.Publisher(**given, token="secret"))
        given = {"dst": whole(values(0)), "address": publisher.address, "token": "secret"}
    with pytest.raises(sp.ShardplanError, match=message):
        getattr(sp, side)(**given | options)


def listening():
    return {one.laddr for one in psutil.Process().net_connections() if one.status == "LISTEN"}


def framed(message):
    text = message if isinstance(message, bytes) else json.dumps(message).encode()
    return len(text).to_bytes(4) + text


@on_both
@pytest.mark.parametrize("token", ["secret", None])
def test_bad_messages_are_refused_while_a_subscriber_carries_on(closing, transport, token):
    live, out, rng = values(0), values(0), random.Random(0)
    before = listening()
    publisher = closing(
        sp.Publisher(whole(live), ANYWHERE, transport=transport, token=token, timeout=2)
    )
    subscriber = closing(sp.Subscriber(whole(out), publisher.address, token=token))
    assert publisher.publish(0) == subscriber.pull()
    # These are the control port and the data port. NIXL opens none.
    (host, control), (other_host, data) = listening() - before
    assert host == other_host == "127.0.0.1"
    greeting = framed({"protocol": sp.ir.protocol.PROTOCOL, "nonce": "0" * 32})
    junk = [
        b"\xff" * 4,
        framed(b"{")[:-1],
        framed([1]),
        framed({"ask": "pin", "pull": -1}),
        framed({"ask": "join"}),
    ]
    junk += [
        framed(rng.randbytes(50)),
        rng.randbytes(999),
        framed({"protocol": "0", "nonce": "0" * 32}),
    ]
    junk += [greeting + one for one in junk]
    junk += [greeting + framed({"ask": "fetch", "what": "offer"})] * bool(token)
    order = {"tensors": [0], "pieces": [[0, [4], [1], 0 if token else 2**40]]}
    junk += [greeting + framed({"ask": "locate", "slot": 0, "orders": [order]})]
    junk += [greeting + framed({"ask": "send", "slot": 0, "orders": [order]})] * bool(token)
    for number, (message, port) in enumerate(product(junk, (control, data)), 1):
        with socket.create_connection(("127.0.0.1", port), 10) as stranger:
            answer = b""
            stranger.sendall(message)
            with suppress(OSError):
                stranger.shutdown(socket.SHUT_WR)
            with suppress(ConnectionError):  # a refusal that leaves bytes unread ends in a reset
                while part := stranger.recv(999):
                    answer += part
            assert b"refusal" in answer and b"odd" not in answer
        live["odd"] += 1
        assert publisher.publish() == subscriber.pull() == number
    torch.testing.assert_close(out, live)


def test_a_loader_gets_the_sources_order_and_may_raise(closing):
    live, seen = {"a": torch.ones(2), "b": torch.ones(3), "c": torch.ones(2)}, []

    def loader(pairs):
        for name, own in pairs:
            seen.append(name)
            if own.sum().item() > 2:
                raise ValueError("too large")

    publisher = closing(sp.Publisher(whole(live), ANYWHERE))
    subscriber = closing(sp.Subscriber(loader, publisher.address))
    publisher.publish()
    with pytest.raises(sp.ShardplanError, match="too large") as caught:
        subscriber.pull()
    assert seen[:3] == list(live) and caught.value.mixed


@contextmanager
def until_it_connects_again():
    with patch("socket.create_connection", wraps=socket.create_connection) as connect:
        yield
        eventually(lambda: connect.call_count > 1)


@pytest.mark.parametrize("listens", [pytest.param(True, marks=pytest.mark.full), False])
def test_closing_ends_another_threads_pull(closing, listens):
    address = free_address()
    if listens:
        closing(sp.Publisher(whole(values(1)), address))
    subscriber = sp.Subscriber(whole(values(0)), address)
    with ThreadPoolExecutor(1) as thread:
        with until_it_waits() if listens else until_it_connects_again():
            pull = thread.submit(subscriber.pull)
        subscriber.close()
        with pytest.raises(sp.ShardplanError, match="subscriber is closed"):
            pull.result(30)


def test_a_forked_child_leaves_the_port_alone(closing):
    publisher = closing(sp.Publisher(whole(values(1)), ANYWHERE))
    if not (child := os.fork()):
        listens = any(one.status == "LISTEN" for one in psutil.Process().net_connections())
        publisher.close()  # as at its exit
        os._exit(listens)
    assert os.waitpid(child, 0)[1] == 0
    assert publisher.publish() == closing(sp.Subscriber(whole(values(0)), publisher.address)).pull()


@needs_nixl
def test_columns_are_read_in_few_regions(closing):
    live, out = torch.zeros(2**18, 4), torch.zeros(2**18, 2)
    publisher = closing(sp.Publisher(whole({"w": live}), ANYWHERE, transport="nixl"))
    dst = {"w": (out, ((0, 1), (2**18, 3)))}
    subscriber = closing(sp.Subscriber(dst, publisher.address, memory_limit="1MiB"))
    for _ in range(2):
        live.normal_()
        with patch.object(Agent, "start_read", autospec=True, side_effect=Agent.start_read) as read:
            assert publisher.publish() == subscriber.pull() and torch.equal(out, live[:, 1:3])
        assert sum(len(call.args[-1]) for call in read.call_args_list) == 4


@needs_nixl
@pytest.mark.parametrize("listed", ["all", "tcp,sm", "^cuda_ipc"])
def test_nixl_is_refused_where_it_could_use_tcp(closing, monkeypatch, listed):
    publisher = closing(sp.Publisher(whole(values(1)), ANYWHERE, transport="nixl"))
    publisher.publish()
    monkeypatch.setenv("UCX_TLS", listed)
    with pytest.raises(sp.ShardplanError, match="fall back on TCP"):
        sp.Publisher(whole(values(1)), ANYWHERE, transport="nixl")
    with pytest.raises(sp.ShardplanError, match="fall back on TCP"):
        sp.Subscriber(whole(values(0)), publisher.address, transport="nixl")
    out = values(0)
    with patch.object(Agent, "__init__", side_effect=AssertionError):
        assert closing(sp.Subscriber(whole(out), publisher.address)).pull() == 1
    torch.testing.assert_close(out, values(1))


@needs_nixl
def test_nixl_is_refused_between_hosts_without_rdma():
    with (
        patch("shardplan.executor.readers.nixl.has_rdma", return_value=False),
        pytest.raises(sp.ShardplanError, match="no RDMA device"),
    ):
        sp.Publisher(whole(values(1)), "0.0.0.0:0", transport="nixl", token="secret")


@on_both
@pytest.mark.parametrize("copy", [True, False])
def test_both_sides_may_free_and_remap_their_storage_between_versions(closing, transport, copy):
    live, out = values(0), values(0)
    publisher = closing(sp.Publisher(whole(live), ANYWHERE, transport=transport, copy=copy))
    subscriber = closing(sp.Subscriber(whole(out), publisher.address))
    for version in (1, 2):
        for name, own in (*live.items(), *out.items()):
            size = own.untyped_storage().nbytes()
            own.untyped_storage().resize_(0).resize_(size)
            own.copy_(values(version * (own is live[name]))[name])
        assert publisher.publish() == subscriber.pull()
        publisher.retract()
        torch.testing.assert_close(out, values(version))


def test_another_protocol_is_named(closing):
    with socket.create_server(("127.0.0.1", 0)) as server:

        def greet():
            closing(server.accept()[0]).sendall(framed({"protocol": "99", "nonce": "0" * 32}))

        threading.Thread(target=greet).start()
        with pytest.raises(sp.ShardplanError, match=r"speaks protocol '99'.*same release"):
            sp.Subscriber(whole(values(0)), f"127.0.0.1:{server.getsockname()[1]}")


# What each rank of a job keeps between calls.
STATE = {}


def usage(rank):
    return psutil.Process().memory_info().rss, psutil.Process().num_fds()


def start_trainer(rank, transport, delta):
    mesh = init_device_mesh("cpu", (2,))

    def listed():
        src = {}
        for name, tensor in values(STATE["version"]).items():
            local, placement = (
                (tensor / 2, Partial()) if name == "odd" else (tensor.chunk(2)[rank], Shard(0))
            )
            src[name] = DTensor.from_local(local, mesh, [placement])
        return STATE.setdefault("live", src)

    STATE["version"] = 0
    STATE["publisher"] = sp.Publisher(listed, ANYWHERE, transport=transport, timeout=3, delta=delta)
    return STATE["publisher"].address


def train(rank, versions):
    for _ in range(versions):
        STATE["version"] += 1
        STATE.pop("live", None)
        assert STATE["publisher"].publish() == STATE["version"]
        for own in STATE["live"].values():
            own.to_local().fill_(-1)
    return usage(rank)


def subscribe(rank, address, placement):
    mesh = sp.Mesh((dist.get_world_size(),))
    ends = {n: sp.Layout(s, mesh, placement if len(s) > 1 else "R") for n, s in SHAPES.items()}
    STATE["dst"] = {name: (torch.zeros(end.local_shape(rank)), end) for name, end in ends.items()}
    STATE["subscriber"] = sp.Subscriber(STATE["dst"], address, memory_limit="512KiB")
    STATE["is_cut"] = placement != "R"


def pull_until(rank, last):
    pulled = []
    while not pulled or pulled[-1] < last:
        pulled.append(STATE["subscriber"].pull())
        for name, tensor in values(pulled[-1]).items():
            cut = STATE["is_cut"] and tensor.ndim > 1
            assert torch.equal(
                STATE["dst"][name][0],
                tensor.chunk(dist.get_world_size(), 1)[rank] if cut else tensor,
            )
    return pulled, usage(rank)


def struck_in_a_pull(rank, number):
    with patch.object(ReceiveBuffer, "addresses", lambda _: os.kill(os.getpid(), number)):
        STATE["subscriber"].pull()


def struck_before_a_commit(rank, number):
    STATE["subscriber"].fetch()
    os.kill(os.getpid(), number)


@pytest.mark.parametrize(
    ("transport", "delta", "struck"),
    [
        ("tcp", False, struck_in_a_pull),
        full("tcp", True, struck_in_a_pull),
        full("tcp", True, struck_before_a_commit),
        pytest.param("nixl", False, struck_in_a_pull, marks=[needs_nixl, pytest.mark.full]),
    ],
)
def test_subscribers_freeze_die_and_join_late(closing, transport, delta, struck):
    trainer, steady, frozen, killed, late = jobs = [Job(world) for world in (2, 2, 1, 1, 2)]
    more_descriptors = 2 * (transport == "nixl")
    threads = ThreadPoolExecutor(4)
    try:
        address = trainer.run(start_trainer, transport, delta)[0]
        for job in (steady, frozen, killed):
            job.run(subscribe, address, "S(1)")
        for job, number in ((frozen, signal.SIGSTOP), (killed, signal.SIGKILL)):
            job.pipes[0].send((struck, (number,)))
        pulling = threads.submit(steady.run, pull_until, 100)
        early = trainer.run(train, 100)
        eventually(lambda: psutil.Process(frozen.processes[0].pid).status() == "stopped")
        eventually(lambda: not killed.processes[0].is_alive())
        halfway = pulling.result()
        late.run(subscribe, address, "R")
        for last in range(120, 201, 20):
            pulling = [threads.submit(job.run, pull_until, last) for job in (steady, late)]
            trainer.run(train, 20)
            for first, second in (one.result() for one in pulling):
                assert first[0] == second[0]
        late.close()
        for before, after in zip(halfway, pulling[0].result(), strict=True):
            assert after[1][0] < before[1][0] + 2**23 and after[1][1] <= before[1][1]
        trainer.run(train, 1)
        # The trainer lets go of the late job in the background.
        eventually(
            lambda: all(
                after[0] < before[0] + 2**24 and after[1] <= before[1] + more_descriptors
                for before, after in zip(early, trainer.run(usage), strict=True)
            )
        )
    finally:
        frozen.stop()
        for job in jobs:
            job.close()
        threads.shutdown()


@pytest.mark.parametrize("delta", [full(False), True])
@pytest.mark.parametrize("number", [signal.SIGKILL, full(signal.SIGSTOP)])
def test_a_trainer_dies_or_freezes_around_a_fetch(closing, delta, number):
    trainer, out = Job(2), values(0)
    try:
        address = trainer.run(start_trainer, "tcp", delta)[0]
        subscriber = closing(sp.Subscriber(whole(out), address, timeout=3, memory_limit="64KiB"))
        other = closing(sp.Subscriber(whole(unchanged := values(0)), address, timeout=3))
        trainer.run(train, 1)
        assert subscriber.pull() == other.pull() == 1
        trainer.run(train, 1)
        fetched, begin = subscriber.fetch(), TcpReader.begin

        def strike(*arguments):
            for process in trainer.processes:
                os.kill(process.pid, number)
                eventually(lambda p=process: not p.is_alive() or is_stopped(p))
            begin(*arguments)

        with (
            patch.object(TcpReader, "begin", strike),
            pytest.raises(sp.ShardplanError, match="destination is unchanged"),
        ):
            other.fetch()
        assert fetched.commit() == 2
        assert subscriber.pull(timeout=0.1) is None
        torch.testing.assert_close((out, unchanged), (values(2), values(1)))
    finally:
        trainer.stop()
        trainer.close()


def is_stopped(process):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(process.pid).status() == "stopped"


def start_stages(rank, transport, copy):
    """Each rank has one tensor, as in a pipeline."""
    STATE["live"] = {"ab"[rank]: (torch.ones(64, 1024), ((0, 0), (64, 1024)))}
    options = {"transport": transport, "copy": copy, "timeout": 1}
    STATE["publisher"] = sp.Publisher(STATE["live"].copy, ANYWHERE, **options)
    return STATE["publisher"].address


def publish_late_and_close(rank):
    """The delay would let rank 1 close too early. A right publisher passes with any delay."""
    announce = Versions.announce
    with patch.object(Versions, "announce", lambda *own: (time.sleep(0.2), announce(*own))):
        STATE["publisher"].publish()
    STATE["publisher"].close()


def publish_new_storage_after_a_failure(rank):
    publisher, ((name, (old, box)),) = STATE["publisher"], STATE["live"].items()
    publisher.publish()
    publisher.retract()
    STATE["live"][name] = torch.full((1024, 64), 2.0).T if rank else old + 1, box
    with pytest.raises(sp.ShardplanError, match="only serve contiguous"):
        publisher.publish()
    STATE["live"][name] = STATE["live"][name][0].contiguous(), box
    STATE["old"] = old
    publisher.publish()


@on_both
@pytest.mark.full
def test_a_slow_pull_of_the_last_version_ends_well(closing, transport):
    trainer, out, unpack = (
        Job(2),
        {name: torch.zeros(64, 1024) for name in "ab"},
        ReceiveBuffer.unpack,
    )
    try:
        address = trainer.run(start_stages, transport, True)[0]
        subscriber = closing(sp.Subscriber(whole(out), address, memory_limit="32KiB"))
        # In all, the pull takes longer than the publisher's timeout.
        slowly = patch.object(ReceiveBuffer, "unpack", lambda own: time.sleep(0.08) or unpack(own))
        with ThreadPoolExecutor(1) as thread, slowly:
            with until_it_waits():
                pull = thread.submit(subscriber.pull)
            trainer.run(publish_late_and_close)
            assert pull.result(30) == 1 and all(own.all() for own in out.values())
    finally:
        trainer.close()


@needs_nixl
def test_a_failed_publish_leaves_no_old_address_and_a_dead_trainer_is_noticed(closing):
    trainer, out = Job(2), {name: torch.zeros(64, 1024) for name in "ab"}
    try:
        address = trainer.run(start_stages, "nixl", False)[0]
        trainer.run(publish_new_storage_after_a_failure)
        subscriber = closing(sp.Subscriber(whole(out), address, timeout=2))
        assert subscriber.pull() == 2 and all((own == 2).all() for own in out.values())
        trainer.processes[0].kill()
        with pytest.raises(sp.ShardplanError, match="destination is unchanged"):
            subscriber.pull()
    finally:
        trainer.close()


def pull_after_an_interrupt(rank):
    subscriber = STATE["subscriber"]
    if rank == 1:
        interrupted = patch.object(ReceiveBuffer, "unpack", side_effect=KeyboardInterrupt)
        with interrupted, pytest.raises(KeyboardInterrupt):
            subscriber.pull()
    with pytest.raises(sp.ShardplanError, match="left the call early"):
        subscriber.pull()
    return pull_until(rank, 1)[0]


def pull_what_is_gone(rank):
    """The delay lets rank 1 hear first. A right subscriber passes with any delay."""
    pin = Session.pin
    with (
        patch.object(Session, "pin", lambda *own: time.sleep(0.2 * (rank == 0)) or pin(*own)),
        pytest.raises(sp.ShardplanError, match="Version 0 is gone"),
    ):
        STATE["subscriber"].pull(0)


def test_an_interrupt_or_a_missing_version_fails_the_pull_on_all_ranks(closing):
    publisher, engine = closing(sp.Publisher(whole(values(1)), ANYWHERE)), Job(2)
    publisher.publish()
    try:
        engine.run(subscribe, publisher.address, "S(1)")
        assert engine.run(pull_after_an_interrupt) == [[1], [1]]
        engine.run(pull_what_is_gone)
    finally:
        engine.close()


def start_replicas(rank):
    layout = sp.Layout((1024, 1024), sp.Mesh((2,)), "R")
    src = {name: (torch.ones(layout.shape), layout) for name in "ab"}
    STATE["publisher"] = sp.Publisher(src, ANYWHERE, dtype="bfloat16")
    STATE["publisher"].publish()
    return STATE["publisher"].address


def pull_replicas(rank, address):
    layout = sp.Layout((1024, 1024), sp.Mesh((3,)), "R")
    dst = {name: (torch.zeros(layout.shape, dtype=torch.bfloat16), layout) for name in "ab"}
    with sp.Subscriber(dst, address) as subscriber:
        subscriber.pull()
    assert all((own == 1).all() for own, _ in dst.values())


def count_sent(rank):
    """The kernel's count of written bytes has gloo's messages, and not those of plain sockets."""
    STATE["sent"], send = 0, Connection.send_bytes

    def counting(connection, data, timeout):
        STATE["sent"] += len(data)
        send(connection, data, timeout)

    Connection.send_bytes = counting


def written(rank):
    return bytes_written() + STATE["sent"]


def test_replicas_share_the_reads_and_a_host_takes_each_byte_in_once():
    trainer, engine = jobs = Job(2), Job(3)
    try:
        address = trainer.run(start_replicas)[0]
        for job in jobs:
            job.run(count_sent)
        before = [torch.tensor(job.run(written)) for job in jobs]
        engine.run(pull_replicas, address)
        sent, passed_on = (
            torch.tensor(job.run(written)) - old for job, old in zip(jobs, before, strict=True)
        )
    finally:
        for job in jobs:
            job.close()
    size = 2 * 2 * 1024**2
    assert sent.tolist() == pytest.approx([size / 2] * 2, rel=0.05)
    assert passed_on.sum().item() == pytest.approx(2 * size, rel=0.05)


@pytest.mark.full
def test_the_example_runs_as_three_commands(closing):
    script, address = Path(__file__).parents[2] / "examples" / "publish.py", free_address()

    def started(role, ranks):
        launch = [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={ranks}",
        ]
        command = [sys.executable, *launch, script, role, address]
        return closing(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))

    jobs = [started("serve", 1), started("train", 2)]
    try:
        assert "version" in jobs[0].stdout.readline()
        jobs.append(started("serve", 2))
        for job in (jobs[0], jobs[2]):
            assert (
                "has the trainer's outputs" in job.communicate(timeout=200)[0]
                and not job.returncode
            )
    finally:
        for job in jobs:
            job.terminate()


@needs_nixl
def test_llama_70b_is_read_in_few_regions():
    """The first rank of tp=8 lists its regions for FSDP over 64. No tensor has memory."""
    job, groups = sp.Job.load(Path(__file__).parents[2] / "examples/llama3-70b.toml"), {}
    for number, (name, (_, target)) in enumerate(job.tensors.items()):
        groups.setdefault((target.shape, *target.local_boxes(target.ranks[0])), {})[name] = number
    tensors = [
        TensorGroup(
            layout=sp.Layout(shape, sp.Mesh((64,)), "S(0)"),
            dtype="bfloat16",
            names=tuple(names),
            positions=tuple(names.values()),
        )
        for (shape, _), names in groups.items()
    ]
    flags = {"transport": "nixl", "is_zero_copy": False, "is_on_a_gpu": True}
    source = PublisherSource(offer := Offer(ranks=64, tensors=tensors, ties=(), **flags))
    named = [(source.numbers[name], name, *key) for key, names in groups.items() for name in names]
    reads = _lower(
        {number: (source.catalog[name], shape) for number, name, shape, _ in named},
        {number: [box] for number, _, _, box in named},
        source.read_bytes(None),
        source.packs_below,
        0,
    )
    reader = NixlReader(None, reads, offer, 1)
    endpoint = Endpoint(metadata=b"", device=0, addresses=(0,), packed=(0,) * len(reads))
    reader._endpoints = dict.fromkeys(range(64), endpoint)
    sizes = [
        sizes
        for number, read in enumerate(reads)
        for *_, sizes in reader.regions(number, ReceiveBuffer(read, {}, torch.empty(0)))
    ]
    reader.close()
    due = sum(2 * torch.Size(b - a for a, b in zip(*box, strict=True)).numel() for *_, box in named)
    assert sum(map(sum, sizes)) == due and sum(map(len, sizes)) <= 20_000
