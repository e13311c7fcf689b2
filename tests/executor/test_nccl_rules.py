"""What NCCL demands, checked without a GPU on the calls that its code path makes."""

from collections import Counter, defaultdict, deque
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import shardplan as sp
from shardplan.executor.arrays.torch import TORCH
from shardplan.executor.runtime.communicator import Communicator
from shardplan.executor.transports.transport import Transport

from backend_calls import Call, recording
from cases import plan_of, problem_of, squeezed_plan
from oracle import check_values
from strategies import options, problems, sides_of, squeezes
from tiers import examples
from workers import NcclPathWorkers, device_mesh, each, execute_arrays, pooled, scattered_empty

SUPPORTED = {"int8", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"}
ON_THE_MESH = st.builds(
    lambda src, dst: problem_of([8, 12, 4], [2, 2, 2], ",".join(src), ",".join(dst)),
    st.tuples(*[st.sampled_from(["P", "R", "S(0)", "S(1)", "_S(1,3)"])] * 3),
    st.tuples(*[st.sampled_from(["R", "S(0)", "S(1)", "S(2)"])] * 3),
)


def recorded(rank, saved, inputs, strided):
    """Runs on a mesh whose world has had a collective, as some plans leave ranks out."""
    mesh = device_mesh((2, 2, 2), flattened=("b", "c"))
    with recording() as calls:
        dist.all_reduce(torch.zeros(1))
        return execute_arrays(rank, saved, inputs, strided, mesh), calls


def check_rules(calls, set_up):
    """Replays the calls as NCCL may run them: a rank's next starts only when its last has ended.

    `set_up` has the groups on which a collective has run, and gains those on which one runs now.
    """
    for rank, own in enumerate(calls):
        for call in own:
            assert rank in call.group and 0 < len(call.buffers) <= 8000, "the size of a batch"
            assert all(dtype in SUPPORTED and flat for _, dtype, flat in call.buffers), "a buffer"
            for (_, peer, tag), (size, *_) in zip(call.messages, call.buffers, strict=False):
                assert peer != rank and size and not tag, "a tag, a self-send or an empty message"
    queues = [deque(own) for own in calls]
    pending = [None] * len(calls)  # what is left of the batch at the head of each queue
    while any(queues):
        heads = [queue[0] if queue else None for queue in queues]
        ended = finish_collectives(heads, set_up)
        posted = defaultdict(lambda: ([], []))
        for rank, head in enumerate(heads):
            if head and head.messages:
                assert head.group in set_up, "a batch before any collective"
                pending[rank] = pending[rank] or list(zip(head.messages, head.buffers, strict=True))
                for operation in pending[rank]:
                    sends, peer, _ = operation[0]
                    ends = (rank, peer) if sends else (peer, rank)
                    posted[head.group, *ends][sends].append(operation)
        matched = [
            (*key[1:], *pair) for key, both in posted.items() for pair in zip(*both, strict=False)
        ]
        assert matched or ended, "a deadlock"
        for sender, receiver, receive, send in matched:
            assert send[1] == receive[1], "sizes differ"
            pending[sender].remove(send)
            pending[receiver].remove(receive)
        for rank, head in enumerate(heads):
            if rank in ended or (head and head.messages and not pending[rank]):
                queues[rank].popleft()


def finish_collectives(heads, set_up):
    """The ranks whose collective all of its group has reached."""
    ended = []
    for group in {head.group for head in heads if head and not head.messages}:
        own = [heads[rank] for rank in group]
        if all(head and head.group == group and not head.messages for head in own):
            assert len({(head.name, head.options) for head in own}) == 1, "collectives differ"
            assert len({bool(head.splits) for head in own}) == 1, "only some give split sizes"
            if own[0].splits:
                received, sent = zip(*(head.splits for head in own), strict=True)
                assert list(map(tuple, received)) == list(zip(*sent, strict=True)), "sizes differ"
            else:
                assert len({head.buffers[0] for head in own}) == 1, "sizes differ"
            set_up.add(group)
            ended += group
    return ended


@pytest.fixture(scope="module")
def fresh_workers():
    yield from pooled(NcclPathWorkers())


@pytest.fixture(scope="module")
def fresh(fresh_workers):
    """Ranks on which no other test has set a group up, and the groups that these tests have."""
    return fresh_workers, set()


@examples(120)
@given(
    problem=problems() | ON_THE_MESH, chosen=options(), squeeze=squeezes(), strided=st.booleans()
)
def test_random_plans_keep_to_the_rules(fresh, problem, chosen, squeeze, strided):
    pool, set_up = fresh

    def move(inputs):
        saved = squeezed_plan(problem, min(squeeze, 3), **chosen).to_json()
        results, calls = zip(*pool.run(recorded, saved, inputs, strided), strict=True)
        check_rules(calls, set_up)
        return {rank: result for rank, result in enumerate(results) if result is not None}

    check_values(*sides_of(problem), problem["dtype"], move)


def around_a_barrier(rank):
    """Ranks wait for a handle of many phases on either side of a collective of their own."""
    mesh, plan = (
        device_mesh((2, 2, 2), flattened=("b", "c")),
        plan_of(problem_of([64, 64], [2, 2, 2], "P,S(0),S(1)", "S(1),R,R"), memory_limit=4000),
    )
    with recording() as calls:
        handle = sp.execute(plan, torch.ones(32, 32), group=mesh, async_op=True)
        if rank % 2:
            handle.wait()
        dist.all_reduce(torch.zeros(1))
        assert (handle.wait() == 2).all()
    return calls


def test_where_a_rank_waits_does_not_change_the_order_of_its_calls(fresh):
    calls = fresh[0].run(around_a_barrier)
    assert len(calls[0]) > 5
    check_rules(calls, fresh[1])


BYTES, PAIR, TRIO = (4, "uint8", True), (0, 1), (0, 1, 2)


def collective(group=PAIR, name="all_reduce", buffer=BYTES):
    return Call(name, group, (buffer,))


def message(sends, peer, tag=0, buffer=BYTES, group=PAIR):
    return Call("batch_isend_irecv", group, (buffer,), messages=((sends, peer, tag),))


WARM, LONGER = collective(), (5, "uint8", True)


@pytest.mark.parametrize(
    ("calls", "fault"),
    [
        ([[message(True, 1)], [message(False, 0)]], "before any collective"),
        ([[WARM, message(True, 1)], [WARM, message(False, 0, buffer=LONGER)]], "sizes differ"),
        ([[WARM], [collective(buffer=LONGER)]], "sizes differ"),
        (
            [[WARM._replace(splits=([0, 4], [0, 4]))], [WARM._replace(splits=([2, 0], [4, 0]))]],
            "sizes differ",
        ),
        ([[WARM, message(True, 1, 7)], [WARM, message(False, 0, 7)]], "a tag"),
        ([[WARM, message(True, 1, buffer=(4, "int16", True))], [WARM]], "a buffer"),
        ([[WARM, message(False, 1), message(True, 1)], [WARM, message(False, 0)]], "deadlock"),
        ([[WARM], [collective(name="broadcast")]], "collectives differ"),
        # Two groups, entered in different orders.
        ([[WARM, collective(TRIO)], [collective(TRIO), WARM], [collective(TRIO)]], "deadlock"),
        # A message on one group does not match a receive on another.
        (
            [
                [WARM, collective(TRIO), message(True, 1)],
                [WARM, collective(TRIO), message(False, 0, group=TRIO)],
                [collective(TRIO)],
            ],
            "deadlock",
        ),
    ],
)
def test_the_rules_can_be_broken(calls, fault):
    with pytest.raises(AssertionError, match=fault):
        check_rules(calls, set())


class Stream:
    pass


class Accelerator(TorchDispatchMode):
    """torch's meta device as a GPU with streams. A host sync would read a value, and fail."""

    def __init__(self):
        super().__init__()
        self.current, self.work, self.waits = self.new_stream(), [], []

    def new_stream(self):
        stream = Stream()
        stream.wait_stream = lambda other: self.waits.append((stream, other))
        stream.record_event, stream.wait_event = lambda: stream, stream.wait_stream
        return stream

    def Stream(self, device):
        return self.new_stream()

    def current_stream(self, device):
        return self.current

    def current_device(self):
        return 0

    def device(self, device):
        return nullcontext()

    @contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        yield
        self.current = before

    def __torch_dispatch__(self, function, types, arguments=(), chosen=None):
        name = function.overloadpacket.__name__
        result = function(*arguments, **(chosen or {}))
        tensors = [t for t in tree_leaves((arguments, result)) if isinstance(t, torch.Tensor)]
        assert all(tensor.is_meta for tensor in tensors), f"{name} uses the wrong device"
        if name != "detach":  # it launches nothing, so it is on no stream
            self.work.append((name, self.current))
        return result


class OnMeta(Transport):
    """Notes the stream of each call, and moves nothing."""

    name, library, device, progress = "meta", TORCH, torch.device("meta"), "at once"

    def __init__(self, rank, size):
        super().__init__(None)
        self.rank, self.size, self.gpu = rank, size, Accelerator()

    def on(self, device):
        return self

    def post(self, group, messages, tag=0):
        gpu = self.gpu
        assert all(flat.is_meta for _, flat, _ in messages)
        gpu.work.append(("post", gpu.current))
        return lambda: gpu.work.append(("wait", gpu.current))


def on_an_accelerator(plan, rank, local, group=None):
    """Starts a run from one stream, and waits for it on another. It works on a third."""
    group = group or Communicator(OnMeta(rank, 9))
    gpu, kept = group.transport.gpu, []
    gpu.work.clear()
    with (
        patch.object(torch, "get_device_module", lambda _: gpu),
        patch.object(torch.Tensor, "record_stream", lambda *pair: kept.append(pair)),
        gpu,
    ):
        first, second = gpu.current, gpu.new_stream()
        handle = sp.execute(plan, local, group=group, async_op=True, check=False)
        enqueued = len(gpu.work)
        with gpu.stream(second):
            result = handle.wait()
    side = group.side_stream(group.transport)
    assert side is not first and gpu.waits[-2:] == [(side, first), (second, side)]
    assert all(stream is side for name, stream in gpu.work if name != "empty")
    assert len(gpu.work) == enqueued, "all of a run is enqueued when it starts"
    # The allocator must not reuse a result while the stream that waited may still read it.
    recorded = {(tensor.untyped_storage(), stream) for tensor, stream in kept}
    results = (tensor for tensor in tree_leaves(result) if tensor is not None)
    assert all((tensor.untyped_storage(), second) in recorded for tensor in results)
    return Counter(name for name, _ in gpu.work)


def test_runs_of_messages_on_one_stream_share_their_scratch():
    plan, group = plan_of(problem_of([64, 64], [4], "P", "S(1)")), Communicator(OnMeta(1, 4))
    local = torch.empty(64, 64, device="meta")
    allocated = [on_an_accelerator(plan, 1, local, group)["empty"] for _ in range(3)]
    assert allocated == [2, 1, 1]  # each run makes its result


@examples(60)
@given(problems(), options(), squeezes())
def test_a_run_stays_on_its_device_and_stream(problem, chosen, squeeze):
    plan = squeezed_plan(problem, squeeze, **chosen)
    source = plan.tensors[0].source
    for rank in plan.participants[:3]:
        shapes = source.layout.local_shape(rank)
        local = each(
            lambda s: scattered_empty(s, getattr(torch, source.dtype), "meta"),
            (0,) if shapes is None else shapes,
        )
        on_an_accelerator(plan, rank, local)


def test_a_piece_takes_one_copy_however_many_runs_it_has():
    plan = plan_of(problem_of([40_000, 64], [4], "C(0,5)", "S(1)"))
    work = on_an_accelerator(plan, 1, torch.empty(10_000, 64, device="meta"))
    assert work["copy_"] == 2 + 1 + 2  # to pack, to keep and to unpack; two peers in a row share


def test_small_tensors_share_their_copies():
    pair = [sp.Layout((32, 32), sp.Mesh((4,)), text) for text in ("S(0)", "R")]
    plan = sp.plan_many({str(n): pair for n in range(200)})
    work = on_an_accelerator(
        plan, 1, {str(n): torch.empty(8, 32, device="meta") for n in range(200)}
    )
    assert (work["_foreach_copy_"], work["copy_"], work["post"]) == (3, 0, 1)
