"""The emitters of collectives, on a transport that carries them out in NumPy."""

import math
import random
from collections import defaultdict, deque
from functools import partial, reduce

import numpy as np
import pytest
from hypothesis import given, reject
from hypothesis import strategies as st

import shardplan as sp
from shardplan.executor import as_result
from shardplan.executor.arrays.numpy import NUMPY
from shardplan.executor.lowering.program import Collective
from shardplan.executor.lowering.selection import MESSAGES_ONLY, Capabilities
from shardplan.executor.runtime.arguments import bind, listed
from shardplan.executor.runtime.executable import Executable
from shardplan.executor.runtime.interpreter import Pool, Routine
from shardplan.executor.runtime.simulate import Simulated, run_in_lockstep
from shardplan.ir.kinds import REGULAR_KINDS
from shardplan.planner import adjoint_of

from cases import least_limit, plan_of, problem_of, squeezed_plan
from on_backends import views_in
from oracle import UFUNCS, check_values, numpy_dtype
from programs import messages, programs
from strategies import models, options, problems, sides_of, squeezes
from tiers import examples
from workers import each

WORDS = ["R", "S(0)", "S(1)", "S(2)"]
EVEN = st.builds(
    lambda mesh, src, dst, dtype: problem_of(
        [8, 24, 8], mesh, ",".join(src[: len(mesh)]), ",".join(dst[: len(mesh)]), dtype
    ),
    st.sampled_from([[2], [4], [2, 2], [4, 2], [2, 2, 2]]),
    st.tuples(*[st.sampled_from([*WORDS, "P", "P(avg)", "C(1,1)"])] * 3),
    st.tuples(*[st.sampled_from([*WORDS, "R", "Z(1)"])] * 3),
    st.sampled_from(["float32", "bfloat16", "float16", "complex64"]),
)
ROOTED = st.sampled_from(
    [
        problem_of([8, 6], [4], "S(1,sizes=[0,0,6,0])", "S(0)"),
        problem_of([8, 6], [4], "S(0)", "S(1,sizes=[0,6,0,0])"),
        problem_of([8, 6], [4], "P(avg)", "R", dst_mesh=[1], dst_ranks=[3]),
        problem_of([8, 6], [4], "P(avg,weights=[1,2,3,2])", "R"),
        problem_of([8, 6], [1], "R", "R", dst_mesh=[2], dst_ranks=[5, 2]),
        problem_of([], [4], "P", "R"),
    ]
)
PROBLEMS = problems() | EVEN | ROOTED


class WithCollectives(Simulated):
    def __init__(self, mail, rank, capabilities):
        super().__init__(mail, rank)
        self.capabilities = capabilities

    def collective(self, call, source, target, tag=0):
        members = list(self.capabilities.groups[call.group])
        place = members.index(self.rank)
        self.calls[call.kind] += 1
        if source is not None and target is not None and np.shares_memory(source, target):
            # NCCL allows just this overlap: the smaller buffer is the rank's slot of the larger.
            small, large = sorted((source, target), key=len)
            slot = place * small.nbytes if len(small) < len(large) else 0
            assert call.kind != "all_to_all" and small.ctypes.data == large.ctypes.data + slot
        sent = None if source is None else source.copy()
        for peer in members:
            self.mail[call.group, self.rank, peer].append((call, sent))
        if call.kind == "reduce" and place != call.root:
            source[:] = 99  # as gloo does

        def deliver():
            calls, data = zip(
                *(self.mail[call.group, m, self.rank].popleft() for m in members), strict=True
            )
            assert {(one.kind, one.op, one.root) for one in calls} == {
                (call.kind, call.op, call.root)
            }
            if call.kind == "all_to_all":
                for offset, count, theirs, flat in zip(
                    call.target_offsets, call.target_counts, calls, data, strict=True
                ):
                    assert theirs.source_counts[place] == count
                    target[offset:][:count] = flat[theirs.source_offsets[place] :][:count]
            elif call.kind not in ("reduce", "gather") or place == call.root:
                whole = data[call.root]
                if call.op:
                    whole = reduce(UFUNCS[call.op], data)
                elif "gather" in call.kind:
                    assert len(set(map(len, data))) == 1
                    whole = np.concatenate(data)
                part = np.split(whole, len(members))[place] if "scatter" in call.kind else whole
                target[:] = part.reshape(target.shape)

        return deliver


def all_groups(plan):
    """The plan's ranks and every group of its steps, each in descending order."""
    groups = dict.fromkeys([plan.participants, *(g for step in plan.steps for g in step.groups)])
    axes = [range(number, number + 1) for number in range(len(groups))]
    return Capabilities([group[::-1] for group in groups], axes, native=range(len(groups)))


def run(plan, capabilities, order, made, inputs):
    mail = defaultdict(deque)
    transports = [WithCollectives(mail, rank, capabilities) for rank in plan.participants]
    if not plan.named:
        inputs = {rank: each(partial(np.array, order=order), own) for rank, own in inputs.items()}
    before = repr(inputs)
    results = run_in_lockstep(Executable(plan), inputs, transports)
    assert repr(inputs) == before and not any(mail.values())
    made.update(kind for transport in transports for kind in transport.calls)
    return results


def check_memory(plan, capabilities):
    for gapped in (False, True):
        for program in programs(plan, gapped, capabilities):
            assert program.scratch_bytes <= plan.cost.scratch_bytes


def test_random_pairs_get_their_values_within_the_stated_scratch():
    made = set()
    random_pairs(made)
    assert made == REGULAR_KINDS | {"all_to_all"}


@examples(250)
@given(problem=PROBLEMS, chosen=options(), squeeze=squeezes(), order=st.sampled_from("CF"))
def random_pairs(made, problem, chosen, squeeze, order):
    plan = squeezed_plan(problem, squeeze, **chosen)
    capabilities = all_groups(plan)
    check_memory(plan, capabilities)
    check_values(
        *sides_of(problem), problem["dtype"], partial(run, plan, capabilities, order, made)
    )


def run_in_one_buffer(plan, capabilities, rng, inputs):
    """Like `run`, but each rank's inputs and outputs are views of one array."""
    executable, mail, runs, results = Executable(plan), defaultdict(deque), [], {}
    for rank in plan.participants:
        sides = executable.shards(rank)
        size = 3 + 2 * max(sum(map(math.prod, shapes)) for shapes in sides)
        arena = np.zeros(size, numpy_dtype(plan.tensors[0].target.dtype))
        local, out = (views_in(arena, shapes, rng) for shapes in sides)
        for view, shard in zip(local, listed(inputs.get(rank)), strict=True):
            view[...] = shard
        binding, shards = bind(executable, rank, local, out)
        overlaps = binding.overlaps(tuple(shard.ctypes.data for shard in shards))
        try:
            program = executable.program(rank, binding.strides, capabilities, overlaps)
        except sp.ShardplanError as error:
            assert "in place it must keep" in str(error)
            reject()
        transport = WithCollectives(mail, rank, capabilities)
        routine = Routine(program, NUMPY, transport, None)
        runs.append(routine.run(shards, Pool(NUMPY, None).take(program.scratch_bytes)))
        results |= {rank: as_result(out)} if out else {}
    with np.errstate(all="ignore"):
        while runs := [run for run in runs if next(run, None) is not None]:
            pass
    return results


@examples(250)
@given(PROBLEMS, options(), squeezes(), st.sampled_from("CF"), st.booleans(), st.integers(0, 999))
def test_random_pairs_in_place(problem, chosen, squeeze, order, native, seed):
    plan = squeezed_plan(problem, squeeze, order=order, **chosen)
    capabilities = all_groups(plan) if native else Capabilities()
    move = partial(run_in_one_buffer, plan, capabilities, random.Random(seed))
    check_values(*sides_of(problem), problem["dtype"], move)


@examples(100)
@given(PROBLEMS, options(), squeezes())
def test_an_adjoint_satisfies_its_definition(problem, chosen, squeeze):
    """For any x and y, <plan(x), y> equals <x, adjoint(y)>."""
    src, dst = sides_of(problem)
    if {src.op, dst.op} - {None, "sum"}:
        return
    plan, rng = (
        squeezed_plan(problem | {"dtype": "float64"}, squeeze, **chosen),
        np.random.default_rng(0),
    )
    adjoint = adjoint_of(plan)
    assert adjoint.cost.total_bytes == plan.cost.total_bytes
    x, y = (
        {r: each(lambda s: rng.normal(size=s), end.local_shape(r)) for r in end.ranks}
        for end in (src.layout(), dst.layout())
    )

    def dot(a, b):
        return sum(
            np.sum(p * q) for r in a for p, q in zip(listed(a[r]), listed(b[r]), strict=True)
        )

    for capabilities in (MESSAGES_ONLY, all_groups(plan)):
        check_memory(adjoint, capabilities)
        back = run(adjoint, capabilities, "C", set(), y)
        assert dot(x, back) == pytest.approx(dot(sp.simulate(plan, x), y), abs=1e-9)


@examples(30)
@given(models(PROBLEMS), options(), squeezes())
def test_random_models(model, chosen, squeeze):
    sides = {name: sides_of(problem) for name, (problem, _) in model.items()}
    tensors = {name: (src.layout(), dst.layout()) for name, (src, dst) in sides.items()}
    dtypes = {name: (problem["dtype"], after) for name, (problem, after) in model.items()}
    plan = sp.plan_many(tensors, dtypes, **chosen)
    if squeeze > 1:
        try:
            limit = plan.cost.scratch_bytes // squeeze
            plan = sp.plan_many(tensors, dtypes, memory_limit=limit, **chosen)
        except sp.ShardplanError as error:
            plan = sp.plan_many(tensors, dtypes, memory_limit=least_limit(error), **chosen)
    capabilities, inputs, due = all_groups(plan), defaultdict(dict), {}
    check_memory(plan, capabilities)
    for seed, (name, (src, _)) in enumerate(sides.items()):
        shards, due[name] = src.scatter_numbers(dtypes[name][0], seed)
        for rank, own in shards.items():
            inputs[rank][name] = own
    results = run(plan, capabilities, "C", set(), dict(inputs))
    for name, (src, dst) in sides.items():
        found = dst.gather(
            {r: own[name] for r, own in results.items() if name in own}, dtypes[name][1]
        )
        if src.op or dst.op or src.weights != {(): 1}:
            error = 0.1 if {"bfloat16", "float16"} & set(dtypes[name]) else 1e-5
            np.testing.assert_allclose(
                found.astype(complex), due[name].astype(complex), error, 9 * error
            )
        else:
            assert found.tobytes() == due[name].astype(numpy_dtype(dtypes[name][1])).tobytes()


@examples(150)
@given(PROBLEMS, options(), st.booleans())
def test_packed_pieces_start_on_16_bytes(problem, chosen, native):
    plan = plan_of(problem, **chosen)
    for program in programs(plan, True, all_groups(plan) if native else MESSAGES_ONLY):
        shards = len(sum(Executable(plan).shards(program.rank), ()))
        starts = [(message.view, 0) for message in messages(program)]
        for call in (
            c for phase in program.phases for c in phase.calls if isinstance(c, Collective)
        ):
            starts += ((call.source, offset) for offset in call.source_offsets)
            starts += ((call.target, offset) for offset in call.target_offsets)
        # A buffer between two steps is sent from where it lies, as an input is.
        for view, offset in (
            starts if len(plan.steps) == 1 and not plan.steps[0].moves[0].via else ()
        ):
            if view.memory >= shards:
                start, _, dtype = program.allocations[view.memory - shards]
                assert (start + (view.offset + offset) * dtype.size) % 16 == 0


@pytest.mark.parametrize(
    ("src", "dst", "copies"),
    [
        ("S(0)", "R", (0, 0)),
        ("S(1)", "R", (0, 1)),
        ("P", "S(0)", (0, 0)),
        ("P", "S(2)", (1, 0)),
        ("P", "R", (1, 0)),
        ("S(0)", "S(1)", (1, 0)),
        ("S(1)", "S(0)", (0, 1)),
        ("S(1)", "S(2)", (1, 1)),
    ],
)
def test_a_collective_takes_at_most_one_copy_on_each_side(src, dst, copies):
    plan = plan_of(problem_of([16, 32, 64], [8], src, dst, "bfloat16"), objective="bytes")
    for program in programs(plan, capabilities=Capabilities([range(8)], native={0})):
        (phase,) = program.phases
        assert len(phase.calls) == 1 and not phase.during
        assert (
            tuple(sum(len(i.targets) for i in work) for work in (phase.before, phase.after))
            == copies
        )
