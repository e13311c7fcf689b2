"""The same tests for every backend. Functions that take `place` run on each of four ranks."""

import gc
import itertools
import logging
import logging.handlers
import weakref
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given

import shardplan as sp

from cases import plan_of, problem_of, squeezed_plan
from on_backends import move
from oracle import check_values, numpy_dtype
from strategies import options, problems, sides_of, squeezes
from tiers import examples
from workers import each

FULL = np.arange(64 * 48, dtype="float32").reshape(64, 48)
MESH = sp.Mesh((4,))


def plan_on_four(src, dst, **options):
    return plan_of(problem_of([64, 48], [4], src, dst), **options)


def rows(rank):
    return np.split(FULL, 4)[rank]


def columns(rank):
    return np.split(FULL, 4, 1)[rank]


@pytest.mark.parametrize("strided", [False, True])
@examples(15)
@given(problem=problems(world=4), chosen=options(), squeeze=squeezes())
def test_random_pairs(backend, strided, problem, chosen, squeeze):
    plan = squeezed_plan(problem, squeeze, **chosen)
    check_values(*sides_of(problem), problem["dtype"], partial(move, backend, plan, strided))


@pytest.mark.parametrize(
    "problem",
    [
        problem_of([9, 7], [4], "S(0)", "R", "bfloat16"),
        problem_of([9, 7], [4], "S(0)", "B(1)", "complex128"),
        problem_of([600, 700], [4], "S(1)", "S(0,sizes=[0,550,1,49])"),
        problem_of([9, 7], [4], "P", "S(0,sizes=[5,0,1,3])", "int64"),
        problem_of([9, 7], [4], "P", "R", "float64"),
        problem_of([9, 7], [4], "P", "R", "bool"),
        problem_of([9, 7], [4], "S(1)", "R", "float8_e5m2", dst_mesh=[1], dst_ranks=[2]),
        problem_of([9, 7], [1], "R", "S(1)", "uint16", dst_mesh=[4]),
        problem_of([], [1], "R", "R", dst_mesh=[4]),
        problem_of([3, 2, 4, 3, 5], [2, 2], "S(4),C(1,1)", "Z(2),B(0)"),
    ],
    ids=lambda problem: f"{problem['src']['placements']}-{problem['dst']['placements']}",
)
def test_each_kind_of_step(backend, problem):
    for strided in (False, True):
        plan = plan_of(problem, objective="bytes")
        check_values(*sides_of(problem), problem["dtype"], partial(move, backend, plan, strided))


@pytest.mark.parametrize("op", ["max", "min"])
def test_nan_survives_from_any_rank(backend, op):
    summands = np.where(np.eye(4, 5), np.nan, np.arange(4)[:, None]).astype("float32")
    plan = plan_of(problem_of([5], [4], f"P({op})", "R"))
    for result in move(backend, plan, False, dict(enumerate(summands))).values():
        np.testing.assert_array_equal(result, [np.nan] * 4 + [3 if op == "max" else 0])


def test_casts_round_as_numpy_does(backend):
    values = np.random.default_rng(0).normal(size=(64, 48)).astype("float32")
    plan = sp.plan(
        *(sp.Layout((64, 48), MESH, p) for p in ("S(0)", "S(1)")), ("float32", "bfloat16")
    )
    results = move(backend, plan, True, dict(enumerate(np.split(values, 4))))
    joined = np.concatenate([results[rank] for rank in range(4)], 1)
    assert joined.tobytes() == values.astype(numpy_dtype("bfloat16")).tobytes()


def overflow(place):
    values = torch.tensor([1e5, 470, 1 + 2**-8 + 2**-30, -3], dtype=torch.float64)
    for dtype in ("float8_e4m3fn", "bfloat16") * (place.kind != "numpy"):
        plan = sp.plan(*(sp.Layout((4,), MESH, text) for text in ("S(0)", "R")), ("float64", dtype))
        result = place.execute(plan, values.numpy()[place.rank, None])
        due = values.to(place.kind).to(getattr(torch, dtype))
        assert torch.equal(result.view(torch.uint8), due.view(torch.uint8))


def plans_in_flight_and_a_dropped_handle(place):
    rank = place.rank
    cases = [
        (plan_on_four("P", "R", objective="bytes"), FULL * rank, FULL * 6),
        (plan_on_four("S(0)", "S(1)", memory_limit=2000), rows(rank), columns(rank)),
        (plan_on_four("S(0)", "R"), rows(rank), FULL),
    ]
    for _ in range(3):
        handles = [place.execute(plan, local, async_op=True) for plan, local, _ in cases]
        dropped = place.execute(*cases[1][:2], async_op=True)
        if rank:
            dropped.wait()
        del dropped
        assert (place.take(place.execute(*cases[2][:2])) == FULL).all()
        for number in np.random.default_rng(rank).permutation(3):
            assert (place.take(handles[number].wait()) == cases[number][2]).all()
            assert handles[number].wait() is handles[number].wait()


def each_run_reads_its_own_arguments(place):
    """Nothing that an earlier run of the plan found is taken on trust."""
    plan, local, due = plan_on_four("S(0)", "R"), rows(place.rank), FULL
    run = partial(sp.execute, plan, group=place.group, check=False)
    for strided_local, strided_out in itertools.product([False, True, False], repeat=2):
        out = place.give(0 * due, strided_out)
        assert run(place.give(local, strided_local), out) is out
        assert (place.take(out) == due).all()
    for arguments, message in [
        ((place.give(local.astype("int32")), out), "dtype int32"),
        ((place.give(local), out[1:]), "out has shape"),
        (([place.give(local)] * 2, out), "is 2 shards"),
        ((place.give(local), []), "out is None"),
    ] * 2:
        with pytest.raises(sp.ShardplanError, match=message):
            run(*arguments)
    assert (place.take(out) == due).all()
    forgotten = weakref.ref(out)
    del out, arguments
    gc.collect()
    assert forgotten() is None


def a_transfer_runs_again(place):
    src = {
        name: (place.give(rows(place.rank)), sp.Layout(FULL.shape, MESH, "S(0)")) for name in "ab"
    }
    fused = place.give(np.zeros((64, 24)))
    wanted = sp.Layout(FULL.shape, MESH, "S(1)")
    transfer = sp.Transfer(
        src, {"a": (fused[:, :12], wanted), "b": (fused[:, 12:], wanted)}, place.group
    )
    for factor in (2, 4):
        src["b"][0][...] *= 2
        transfer.run()
        own = columns(place.rank)
        assert (place.take(fused) == np.hstack([own, factor * own])).all()


def named_tensors(place):
    pair = [sp.Layout(FULL.shape, MESH, text) for text in ("S(0)", "S(1)")]
    plan = sp.plan_many({"there": pair, "back": pair[::-1]})
    local = {"there": place.give(rows(place.rank)), "back": place.give(columns(place.rank))}
    result = sp.execute(plan, local, group=place.group)
    assert (place.take(result["there"]) == columns(place.rank)).all()
    assert (place.take(result["back"]) == rows(place.rank)).all()
    lone = sp.plan_many({"w": (sp.Layout(FULL.shape, sp.Mesh((1,)), "R"), pair[0])})
    local = None if place.rank else {"w": place.give(FULL)}
    assert place.is_on_device or list(sp.execute(lone, local, group=place.group)) == ["w"]


def own_boxes(place):
    cuts = [0, 10, 10, 33, 64]
    held = (cuts[place.rank], 0), (cuts[place.rank + 1], 48)
    wanted = [None, ((0, 0), (64, 5)), [((0, 5), (9, 48)), ((9, 5), (64, 48))], ((70, 0), (70, 0))]
    plan = sp.plan(*sp.layouts_from_boxes(held, wanted[place.rank], place.group))
    result = place.take(place.execute(plan, FULL[held[0][0] : held[1][0]]))
    due = [None, FULL[:, :5], [FULL[:9, 5:], FULL[9:, 5:]], FULL[:0, :0]][place.rank]
    assert each(np.ndarray.tolist, result) == each(np.ndarray.tolist, due)


def waiting_on_another_stream(place):
    """On the host there are no streams, and this is a plain run."""
    plan = plan_on_four("P", "S(1)", memory_limit=4000)
    for factor in range(1, 4):
        with place.module.stream(place.module.Stream()) if place.is_on_device else nullcontext():
            handle = place.execute(plan, FULL * factor, async_op=True)
        assert (place.take(handle.wait()) == 4 * factor * columns(place.rank)).all()


def logs(place):
    logger, handler = logging.getLogger("shardplan"), logging.handlers.BufferingHandler(99)
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        plan = plan_on_four("S(0)", "R", topology=sp.Topology(note=f"{place.kind} logs"))
        place.execute(plan, rows(place.rank))
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
    assert [record.getMessage().split()[0] for record in handler.buffer] == [
        "Planned",
        "Lowered",
        "Rank",
    ]


@pytest.mark.parametrize(
    "scenario",
    [
        plans_in_flight_and_a_dropped_handle,
        each_run_reads_its_own_arguments,
        a_transfer_runs_again,
        named_tensors,
        overflow,
        own_boxes,
        waiting_on_another_stream,
        logs,
    ],
)
def test_on_every_rank(ranks, scenario):
    assert ranks.run(scenario) == [None] * 4


def mistake(place, which):
    rank, new = place.rank, 4 * (1 + len(which) + 50 * len(place.kind))
    fresh, other = (plan_of(problem_of([new, 48], [4], "S(0)", dst)) for dst in ("R", "S(1)"))
    known, local = plan_on_four("S(0)", "R"), np.ones((new // 4, 48), "float32")
    place.execute(known, rows(rank))
    room = place.give(FULL)
    box = (16 * rank, 0), (16 * rank + 16, 48)
    calls = {
        "shape": lambda: place.execute(fresh, local[rank == 2 :]),
        "plan": lambda: place.execute(other if rank == 3 else fresh, local),
        "dtype": lambda: place.execute(
            known, rows(rank).astype(f"f{4 + 4 * (rank == 1)}"), check=True
        ),
        "out": lambda: place.execute(
            plan_of(problem_of([new, 48], [4], "S(0)", "R", dst_mesh=[1])),
            local,
            out=place.give(np.zeros((new, 48), "float32")) if rank in (0, 2) else None,
        ),
        "unfilled": lambda: sp.Transfer(
            {"w": (room[:16], box)}, {"w": (room[16:32], None if rank == 3 else box)}, place.group
        ),
        "gap": lambda: sp.layouts_from_boxes(box, None if rank == 1 else box, place.group),
        "overlap": lambda: sp.layouts_from_boxes(((0, 0), box[1]), box, place.group),
        "corner": lambda: sp.layouts_from_boxes(
            ((0, -1), box[1]) if rank else box, box, place.group
        ),
        "dims": lambda: sp.layouts_from_boxes(box, ((0,), (3,)) if rank == 2 else box, place.group),
    }
    with pytest.raises(sp.ShardplanError) as caught:
        calls[which]()
    assert (place.take(room) == FULL).all()
    assert (place.take(place.execute(known, rows(rank))) == FULL).all()
    return str(caught.value)


@pytest.mark.parametrize(
    ("which", "message"),
    [
        ("shape", "Rank 2's input has shape"),
        ("plan", "Rank 3 runs a different plan from rank 0"),
        ("dtype", "Rank 1's input has dtype float64"),
        ("out", "but that rank is not in the target"),
        ("unfilled", "On rank 3: Tensor 'w' of dst: Its shard has shape (16, 48), but None"),
        ("gap", "In the target: No rank holds [16:32, 0:48]"),
        ("overlap", "In the source: Boxes of ranks 0 and 1 overlap"),
        ("corner", "On rank 1: An entry of rank 1's corner"),
        ("dims", "disagree on the number of dims"),
    ],
)
def test_a_mistake_raises_alike_and_the_group_stays_usable(ranks, which, message):
    (error,) = set(ranks.run(mistake, which))
    assert message in error
