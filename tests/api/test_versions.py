"""Numbered versions, deadlines, fetching and deltas, between a publisher and its subscribers."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch

import shardplan as sp
from shardplan.transfer.peers import Peers
from shardplan.transfer.publishing.connection import Client, Connection
from shardplan.transfer.publishing.readers import TcpReader

from engines import Engine, weights
from tiers import full
from workers import eventually

refused = partial(pytest.raises, sp.ShardplanError)


@contextmanager
def pair(shape=(4, 4), dtype=torch.float32, **options):
    weight, served = (torch.zeros(shape, dtype=dtype) for _ in range(2))
    with (
        sp.Publisher({"w": weight}, "127.0.0.1:0", **options) as publisher,
        sp.Subscriber({"w": served}, publisher.address, timeout=5) as subscriber,
    ):

        def publish(version):
            weight.fill_(version)
            return publisher.publish(version)

        yield publisher, subscriber, publish, served


@contextmanager
def counting_bytes():
    sizes, send = [], Connection.send_bytes

    def counted(connection, data, timeout):
        sizes.append(len(data))
        send(connection, data, timeout)

    with patch.object(Connection, "send_bytes", counted):
        yield sizes


def bits(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8)


def test_the_trainer_numbers_its_versions():
    with pair() as (publisher, subscriber, publish, served):
        assert publish(0) == subscriber.pull() == 0
        assert publish(1200) == subscriber.pull(1200) == 1200
        for bad, cause in [(1200, "not above"), (-1, "an integer"), (1.5, "an integer")]:
            with refused(match=cause):
                publish(bad)
        served.zero_()
        assert subscriber.pull(1200) == 1200 and (served == 1200).all()
        assert publisher.publish() == 1201


@pytest.mark.parametrize("delta", [False, True])
def test_a_pull_gets_exactly_its_version_or_says_that_it_is_gone(delta):
    with pair(delta=delta) as (_, subscriber, publish, served), ThreadPoolExecutor(1) as thread:
        with patch.object(Client, "send", autospec=True, side_effect=Client.send) as send:
            waiting = thread.submit(subscriber.pull, 3)
            eventually(lambda: sum(call.args[1].ask == "pin" for call in send.call_args_list) > 1)
        for version in (1, 2, 3, 4, 6):
            publish(version)
        assert waiting.result(30) == 3 and (served == 3).all()
        for gone in (2, 5) if delta else (2, 4, 5):
            with refused(match=f"Version {gone} is gone.* last one is 6.* unchanged"):
                subscriber.pull(gone)
        for version in (6, 4, 6) if delta else (6,):
            assert subscriber.pull(version) == version and (served == version).all()


def test_a_version_stays_while_it_is_read():
    with pair() as (publisher, subscriber, publish, served):
        late, begin, got = torch.zeros(4, 4), TcpReader.begin, []
        other = sp.Subscriber({"w": late}, publisher.address)

        def meanwhile(*arguments):
            if not got:
                got.append(publish(2))
                got.append(other.pull(1))
            begin(*arguments)

        publish(1)
        with other, patch.object(TcpReader, "begin", meanwhile):
            assert subscriber.pull() == 1
        assert got == [2, 1] and (served == 1).all() and (late == 1).all()


def test_a_pull_gives_up_at_its_deadline():
    with pair() as (publisher, subscriber, publish, served):
        assert subscriber.pull(timeout=0) is subscriber.fetch(timeout=0.05) is None
        publish(1)  # which must not wait for the pulls that have given up
        publisher.retract()
        publish(2)
        assert subscriber.pull(3, timeout=0) is None and subscriber.poll() == 2
        assert not served.any()
        assert subscriber.pull(timeout=5) == 2 and subscriber.pull(timeout=0) is None
        with refused(match="must be seconds"):
            subscriber.pull(timeout=-1)
        publisher.close()
        assert subscriber.pull(timeout=0.05) is None


@pytest.mark.parametrize("delta", [False, True])
def test_a_fetch_leaves_the_destination_alone_until_it_is_committed(delta):
    with pair(delta=delta) as (publisher, subscriber, publish, served):
        with refused(match="publish"):
            publisher.wait(1)
        publish(1)
        first = subscriber.fetch()
        assert first.version == 1 and not served.any() and not publisher.wait(1, timeout=0)
        first.commit()
        assert (served == 1).all() and publisher.wait(1) and not publisher.wait(2, timeout=0.05)
        publish(2)
        assert not publisher.wait(1, timeout=0)
        second = subscriber.fetch()
        with refused(match="no longer in memory.*unchanged"):
            first.commit()
        publisher.close()
        second.commit()
        assert (served == 2).all()


def test_a_subscriber_that_connects_again_is_counted_once():
    with pair() as (publisher, subscriber, publish, _):
        publish(2)
        subscriber.pull()
        with refused(match="gone"):
            subscriber.pull(1)
        assert subscriber.pull(2) == 2 and not publisher.wait(2, timeout=0)


def test_the_ranks_of_a_waiting_publisher_keep_meeting():
    """NCCL's watchdog would end ranks that stayed in one collective for the whole wait."""
    with pair() as (publisher, _, publish, _):
        publish(1)
        with patch.object(Peers, "gather", autospec=True, side_effect=Peers.gather) as gather:
            assert not publisher.wait(1, timeout=0.6)
        assert gather.call_count > 1


def test_a_tied_weight_has_one_snapshot(caplog):
    weight, out = torch.rand(100, 10), {name: torch.zeros(100, 10) for name in "abc"}
    caplog.set_level("INFO", "shardplan")
    with (
        sp.Publisher(
            {"a": weight, "b": -weight, "c": weight}, "127.0.0.1:0", delta=True
        ) as publisher,
        sp.Subscriber(out, publisher.address) as subscriber,
    ):
        other = -weight
        for _ in range(2):
            weight[3, 3] += 1
            assert publisher.publish() == subscriber.pull()
            torch.testing.assert_close(out, {"a": weight, "b": other, "c": weight})
    assert "version 1: 8000 bytes" in caplog.text


DTYPES = torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.int64, torch.complex128


@pytest.mark.parametrize("seeds", [range(12), full(range(12, 60))])
def test_deltas_give_every_bit_in_any_layout(seeds):
    for seed in seeds:
        rng, _ = random.Random(seed), torch.manual_seed(seed)
        dtype, shape = rng.choice(DTYPES), [rng.randint(1, 40) for _ in range(rng.randint(0, 3))]
        raw = torch.randint(256, (torch.Size(shape).numel() * dtype.itemsize,), dtype=torch.uint8)
        weight = raw.view(dtype).view(shape)
        lower = [rng.randrange(n) for n in shape]
        upper = [rng.randint(low + 1, n) for low, n in zip(lower, shape, strict=True)]
        own = weight[tuple(map(slice, lower, upper))]
        served = torch.empty(own.shape[::-1], dtype=dtype).permute([*range(own.ndim)][::-1])
        options = {"transport": "nixl"} if seed % 6 == 5 and find_spec("nixl") else {}
        dst, limit = {"w": (served, (lower, upper))}, rng.choice([None, 2000])
        with (
            sp.Publisher({"w": weight}, "127.0.0.1:0", delta=True, **options) as publisher,
            sp.Subscriber(dst, publisher.address, memory_limit=limit) as subscriber,
        ):
            for _ in range(6):
                raw[torch.rand(len(raw)) < rng.choice([0, 0.003, 0.02, 1])] += 128
                publisher.publish()
                if rng.random() < 0.3:
                    continue
                if rng.random() < 0.3:  # the engine's weights are no longer the base
                    served.copy_(torch.zeros((), dtype=dtype))
                subscriber.pull()
                assert bits(served).equal(bits(own)), seed


def test_a_delta_is_small_and_has_only_the_subscribers_own_changes():
    torch.manual_seed(0)
    weight, served = (0.02 * torch.randn(1024, 1024)).bfloat16(), torch.zeros(1024, 256)

    def pulled(steps, columns=slice(None)):
        for _ in range(steps):
            own = weight.view(torch.int16)[:, columns]
            own += torch.rand(own.shape) < 0.01
            publisher.publish()
        with counting_bytes() as sizes:
            subscriber.pull()
        assert served.equal(weight[:, :256].float())
        return sum(sizes) / (2 * served.numel())

    with (
        sp.Publisher({"w": weight}, "127.0.0.1:0", delta=True) as publisher,
        sp.Subscriber({"w": (served, ((0, 0), (1024, 256)))}, publisher.address) as subscriber,
    ):
        assert pulled(2) > 1
        assert pulled(1) < 1 / 40
        assert pulled(3) < 3 / 40
        assert pulled(1, slice(256, None)) < 1 / 500
        weight.neg_()
        assert 1 < pulled(1) < 1.01


def test_deltas_go_on_past_the_range_of_a_stamp():
    weight, served, late = (torch.zeros(2**14) for _ in range(3))
    with (
        sp.Publisher({"w": weight}, "127.0.0.1:0", delta=True) as publisher,
        sp.Subscriber({"w": served}, publisher.address) as subscriber,
        sp.Subscriber({"w": late}, publisher.address) as seldom,
    ):
        for step in range(400):
            weight[step] = 1
            publisher.publish()
            with counting_bytes() as sizes:
                if step % 127 == 0 or step in (255, 256):
                    assert subscriber.pull() and served.equal(weight)
            assert not step or sum(sizes) < 2000
            if step in (0, 399):
                assert seldom.pull() and late.equal(weight)


def test_a_restarted_publisher_and_a_failed_fetch_leave_no_base():
    weight, served = torch.zeros(999), torch.zeros(999)
    first = sp.Publisher({"w": weight}, "127.0.0.1:0", delta=True)
    with sp.Subscriber({"w": served}, first.address) as subscriber:
        assert first.publish() == subscriber.pull()
        first.close()
        weight[1] = 1
        with sp.Publisher({"w": weight}, first.address, delta=True) as second:
            second.publish()
            assert second.publish() == subscriber.pull() and served.equal(weight)

            def spoil(_, buffer):
                buffer.staging.fill_(1)
                raise RuntimeError("cut off")

            second.publish()
            with patch.object(TcpReader, "_receive", spoil), refused(match="unchanged"):
                subscriber.pull()
            assert subscriber.pull() == 3 and served.equal(weight)


def test_deltas_reach_a_loader_that_takes_some_tensors_whole():
    live, engine, theirs = weights(0), Engine(1, 4), Engine(1, 4)
    with (
        sp.Publisher(live, "127.0.0.1:0", delta=True) as publisher,
        sp.Subscriber(engine.load_weights, publisher.address, strict=False) as subscriber,
    ):
        for version in range(3):
            for own in live.values():
                own.view(-1)[-1] += 1
            publisher.publish()
            subscriber.pull() if version % 2 else subscriber.fetch().commit()
            theirs.load_weights(live.items())
            torch.testing.assert_close(engine.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def test_a_commit_never_brings_back_what_a_pull_has_replaced():
    with pair() as (publisher, subscriber, publish, served):
        publish(1)
        old = subscriber.fetch()
        assert publish(2) == subscriber.pull()
        publish(3)
        with refused(match="no longer in memory"):
            old.commit()
        new = subscriber.fetch()
        with refused(match="no longer in memory"):
            old.commit()
        assert (served == 2).all()
        assert new.commit() == 3 and publisher.wait(1, timeout=0)


def test_a_commit_beside_a_waiting_fetch_is_refused():
    with pair() as (_, subscriber, publish, _), ThreadPoolExecutor(1) as thread:
        publish(1)
        first = subscriber.fetch()
        with patch.object(Client, "send", autospec=True, side_effect=Client.send) as send:
            second = thread.submit(subscriber.fetch, 2)
            eventually(lambda: send.called)
        with refused(match="Another thread"):
            first.commit()
        assert publish(2) == second.result(30).commit()
