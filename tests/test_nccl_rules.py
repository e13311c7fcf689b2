"""What NCCL demands, checked without a GPU on the calls that its code path makes."""

from collections import Counter, defaultdict, deque
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import shardplan as sp
from shardplan.executor import execute
from shardplan.executor.backends import torch_distributed
from shardplan.executor.backends.torch_distributed import TorchDistributed

from cases import plan_of, problem_of, squeezed_plan
from oracle import check_values
from strategies import options, problems, sides_of, squeezes
from workers import each, execute_arrays, scattered_empty

COLLECTIVES = ["all_reduce", "broadcast", "all_gather_single", "all_gather_into_tensor"]
COLLECTIVES += ["reduce_scatter_single", "reduce_scatter_tensor"]
SUPPORTED = {"int8", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"}
NATIVE = [problem_of([64, 9], [8], *ends) for ends in (("S(0)", "R"), ("P", "R"), ("P", "S(0)"))]


def described(tensor):
    return tensor.numel(), str(tensor.dtype).removeprefix("torch."), tensor.is_contiguous()


def recorded(rank, saved, inputs, strided):
    """Runs on gloo as if on a new NCCL group, and lists each call."""
    calls, world = [], dist.group.WORLD

    def noting(name):
        real = getattr(dist, name)

        def call(*arguments, **chosen):
            if name == "batch_isend_irecv":
                calls.append(
                    [(o.op is dist.isend, o.peer, o.tag, described(o.tensor)) for o in arguments[0]]
                )
            else:
                calls.append((name, tuple(map(described, arguments)), chosen.get("group_src")))
            return real(*arguments, **chosen)

        return patch.object(dist, name, call)

    with ExitStack() as stack:
        for name in ("batch_isend_irecv", *filter(lambda name: hasattr(dist, name), COLLECTIVES)):
            stack.enter_context(noting(name))
        fresh = {"_transports": {world: {"cpu": "nccl"}}, "_connected": set()}
        stack.enter_context(patch.object(execute, "_confirmed", {}))
        stack.enter_context(patch.multiple(torch_distributed, _backends={}, **fresh))
        stack.enter_context(
            patch.object(TorchDistributed, "_has_communicator", lambda _: bool(calls))
        )
        if len(participants := sp.Plan.from_json(saved).participants) < 8:
            if rank in participants and len(participants) > 1:
                with pytest.raises(sp.ShardplanError, match="device_id="):
                    execute_arrays(rank, saved, inputs, strided)
            dist.all_reduce(torch.zeros(1))
        return execute_arrays(rank, saved, inputs, strided), calls


def check_rules(calls):
    """Replays the calls as NCCL runs them: a rank's next starts only when its last has ended."""
    for rank, own in enumerate(calls):
        assert not own or isinstance(own[0], tuple), "a batch before any collective"
        for call in own:
            buffers = call[1] if isinstance(call, tuple) else [operation[3] for operation in call]
            assert 0 < len(buffers) <= 8000, "the size of a batch"
            assert all(n and dtype in SUPPORTED and flat for n, dtype, flat in buffers), "a buffer"
            if isinstance(call, list):
                assert all(peer != rank and not tag for _, peer, tag, _ in call), (
                    "a tag or a self-send"
                )
    queues = [
        deque(call if isinstance(call, tuple) else list(call) for call in own) for own in calls
    ]
    while any(queues):
        heads = [queue[0] if queue else None for queue in queues]
        if all(isinstance(head, tuple) for head in heads):
            assert len(set(heads)) == 1, "collectives differ"
            for queue in queues:
                queue.popleft()
            continue
        posted = defaultdict(lambda: ([], []))
        for rank, head in enumerate(heads):
            for operation in head if isinstance(head, list) else ():
                sends, peer = operation[:2]
                posted[(rank, peer) if sends else (peer, rank)][sends].append(operation)
        matched = [
            (*ends, *pair) for ends, both in posted.items() for pair in zip(*both, strict=False)
        ]
        assert matched, "a deadlock"
        for sender, receiver, receive, send in matched:
            assert send[3] == receive[3], "sizes differ"
            heads[sender].remove(send)
            heads[receiver].remove(receive)
        for queue in queues:
            if queue and not queue[0]:
                queue.popleft()


@settings(max_examples=50)
@given(problems() | st.sampled_from(NATIVE), options(), squeezes(), st.booleans())
def test_random_plans_keep_to_the_rules(workers, problem, chosen, squeeze, strided):
    def move(inputs):
        saved = squeezed_plan(problem, squeeze, **chosen).to_json()
        results, calls = zip(*workers.run(recorded, saved, inputs, strided), strict=True)
        check_rules(calls)
        return {rank: result for rank, result in enumerate(results) if result is not None}

    check_values(*sides_of(problem), problem["dtype"], move)


BYTES, WARM = (4, "uint8", True), ("all_reduce", ((1, "float32", True),), None)


@pytest.mark.parametrize(
    ("first", "second", "fault"),
    [
        ([[(True, 1, 0, BYTES)]], [[(False, 0, 0, BYTES)]], "before any collective"),
        (
            [WARM, [(True, 1, 0, BYTES)]],
            [WARM, [(False, 0, 0, (5, "uint8", True))]],
            "sizes differ",
        ),
        ([WARM, [(True, 1, 7, BYTES)]], [WARM, [(False, 0, 7, BYTES)]], "a tag"),
        ([WARM, [(True, 1, 0, (4, "int16", True))]], [WARM], "a buffer"),
        (
            [WARM, [(False, 1, 0, BYTES)], [(True, 1, 0, BYTES)]],
            [WARM, [(False, 0, 0, BYTES)]],
            "deadlock",
        ),
        ([WARM], [("broadcast", *WARM[1:])], "collectives differ"),
    ],
)
def test_the_rules_can_be_broken(first, second, fault):
    with pytest.raises(AssertionError, match=fault):
        check_rules([first, second])


class Accelerator(TorchDispatchMode):
    """torch's meta device as a GPU with streams. A host sync would read a value, and fail."""

    def __init__(self):
        super().__init__()
        self.current, self.work, self.waits = self.new_stream(), [], []

    def new_stream(self):
        stream = SimpleNamespace(name=object())
        stream.wait_stream = lambda other: self.waits.append((stream, other))
        return stream

    def current_stream(self, device):
        return self.current

    def device(self, device):
        return nullcontext()

    @contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        yield
        self.current = before

    def __torch_dispatch__(self, function, types, arguments=(), chosen=None):
        name = function.overloadpacket.__name__
        result = None if name == "record_stream" else function(*arguments, **(chosen or {}))
        tensors = [t for t in tree_leaves((arguments, result)) if isinstance(t, torch.Tensor)]
        assert all(tensor.is_meta for tensor in tensors), f"{name} uses the wrong device"
        self.work.append((name, self.current))
        return result


def on_an_accelerator(plan, rank, local):
    """Starts a run on one stream, and waits for it on another."""
    group, gpu = dist.ProcessGroup(dist.HashStore(), rank, 9), Accelerator()

    def post(batch):
        assert all(operation.is_meta for operation in batch)
        gpu.work.append(("post", gpu.current))
        return [SimpleNamespace(wait=lambda: gpu.work.append(("wait", gpu.current)))]

    with (
        patch.multiple(
            torch_distributed, _transports={group: {"meta": "nccl"}}, _connected={group}
        ),
        patch.multiple(dist, batch_isend_irecv=post, P2POp=lambda _, tensor, **chosen: tensor),
        patch.object(torch, "get_device_module", lambda _: gpu),
        patch.object(torch.Tensor, "record_stream", lambda *_: None),
        gpu,
    ):
        first, second = gpu.current, gpu.new_stream()
        handle = sp.execute(plan, local, group=group, async_op=True, check=False)
        with gpu.stream(second):
            handle.wait()
    assert all(stream is first for _, stream in gpu.work) and gpu.waits == [(second, first)]
    return Counter(name for name, _ in gpu.work)


@settings(max_examples=60)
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
