"""Runs whose outputs share memory with their inputs, on every backend."""

import math
import random
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import shardplan as sp
from shardplan.executor import listed, member_of
from shardplan.executor.runtime.interpreter import Pool

from cases import plan_of, problem_of, squeezed_plan
from four import Four
from on_backends import views_in
from oracle import check_values, numpy_dtype
from strategies import options, problems, sides_of, squeezes
from tiers import examples, full
from workers import each

MESH = sp.Mesh((4,))


def run_in_one_buffer(place, saved, inputs, seed):
    plan, rng = sp.Plan.from_json(saved), random.Random(seed + place.rank)
    target, own = plan.tensors[0].target, listed(inputs.get(place.rank))
    wanted = listed(each(np.empty, target.layout.local_shape(place.rank)))
    sides = [[shard.shape for shard in side] for side in (own, wanted)]
    size = 3 + 2 * max(sum(map(math.prod, shapes)) for shapes in sides)
    arena = place.give(np.zeros(size, numpy_dtype(target.dtype)))
    local, out = (views_in(arena, shapes, rng) or [arena[:0]] for shapes in sides)
    for view, shard in zip(local, own, strict=False):
        view[...] = place.give(shard)
    try:
        sp.execute(plan, local, out, place.group, check=True)
    except sp.ShardplanError as error:
        assert "in place it must keep" in str(error)
        assert each(np.ndarray.tobytes, place.take(local[: len(own)])) == [s.tobytes() for s in own]
        return "refused"
    results = place.take(out[: len(sides[1])])
    return results[0] if len(results) == 1 else results or None


def move_in_place(ranks, plan, seed, inputs):
    results = ranks.run(run_in_one_buffer, plan.to_json(), inputs, seed)
    assume(not any(isinstance(result, str) for result in results))
    return {rank: result for rank, result in enumerate(results) if result is not None}


@pytest.mark.full
@examples(15)
@given(problem=problems(world=4), chosen=options(), squeeze=squeezes(), seed=st.integers(0, 999))
def test_random_pairs_in_one_buffer(ranks, problem, chosen, squeeze, seed):
    plan = squeezed_plan(problem, squeeze, **chosen)
    check_values(*sides_of(problem), problem["dtype"], partial(move_in_place, ranks, plan, seed))


def scratch_of(run):
    with patch.object(Pool, "take", autospec=True, side_effect=Pool.take) as take:
        run()
    return max((call.args[1] for call in take.call_args_list), default=0)


def stack_layout(slots, shape=(4, 4)):
    return sp.Layout.from_indices(shape, dict(enumerate(slots)))


def experts_are_rebalanced(place):
    """Two layers, within a quarter of one stack. Maps have runs, replicas and local cycles."""
    rng, limit = random.Random(0), 4096
    weights = np.arange(2 * 24 * 512, dtype="float32").reshape(2, 24, 512)
    runs = [[(6 * rank + n) % 24 for n in range(8)] for rank in range(4)]
    dealt = rng.sample([*range(24), *rng.choices(range(24), k=8)], 32)
    maps = [
        runs,
        [own[1:] + own[:1] for own in runs],
        [[*runs[rank - 1][3:], *runs[rank - 2][:3]] for rank in range(4)],
        [dealt[8 * rank :][:8] for rank in range(4)],
    ]
    stacks = {name: place.give(weights[n, runs[place.rank]]) for n, name in enumerate("ab")}
    for old, new in pairwise(maps):
        ends = [stack_layout(slots, (24, 512)) for slots in (old, new)]
        plan = sp.plan_many({"a": ends, "b": ends}, memory_limit=limit)
        assert scratch_of(partial(sp.execute, plan, stacks, stacks, place.group)) <= limit
        for n, stack in enumerate(stacks.values()):
            assert (place.take(stack) == weights[n, new[place.rank]]).all()


def ghosts_are_added_to_their_owners(place):
    blocks = sp.Layout((6, 8), sp.Mesh((2, 2)), "B(0),B(1)")
    plan = sp.plan(blocks, blocks.with_halo(1, periodic=True))
    padded = place.give(np.ones((5, 6), "float32"))
    sp.execute(plan.adjoint(), padded, padded[1:-1, 1:-1], place.group)
    assert (place.take(padded) == np.pad(np.outer([2, 1, 2], [2, 1, 1, 2]) - 1, 1) + 1).all()


def rows_shift_along_a_buffer(place):
    rows, rank = np.arange(400 * 8, dtype="float32").reshape(400, 8), place.rank
    sizes = [100] * 4, [97, 101, 104, 98], [103, 99, 95, 103]
    room = place.give(np.zeros((104, 8), "float32"))
    room[:100] = place.give(rows[100 * rank :][:100])
    for old, new in pairwise(sizes):
        ends = (sp.Layout(rows.shape, MESH, f"S(0,sizes={own})") for own in (old, new))
        run = partial(sp.execute, sp.plan(*ends, memory_limit=600), group=place.group)
        assert scratch_of(partial(run, room[: old[rank]], room[: new[rank]])) <= 600
        assert (place.take(room[: new[rank]]) == rows[sum(new[:rank]) :][: new[rank]]).all()


def collectives_in_place_need_no_scratch(place):
    line, rank = np.arange(64.0, dtype="float32"), place.rank
    whole = place.give(np.where(line // 16 == rank, line, 0))
    gather = plan_of(problem_of([64], [4], "S(0)", "R"))
    run = partial(sp.execute, out=whole, group=place.group)
    assert scratch_of(partial(run, gather, whole[16 * rank :][:16])) == 0
    assert (place.take(whole) == line).all()
    add = plan_of(problem_of([64], [4], "P", "R"))
    used = scratch_of(partial(run, add, whole))
    assert (place.take(whole) == 4 * line).all()
    assert used == 0 or not member_of(place.group).transport.capabilities.prefers_collectives


def a_transfer_refuses_its_spoiled_source(place):
    rank, line = place.rank, np.arange(8.0, dtype="float32")
    own = place.give(line[2 * rank :][:2])
    # Rank 0 keeps its values, and must still refuse with the others.
    ends = (sp.Layout((8,), sp.Mesh((4,), ranks=ranks), "S(0)") for ranks in (None, [0, 3, 1, 2]))
    transfer = sp.Transfer(*({"w": (own, end)} for end in ends), place.group)
    transfer.run()
    with pytest.raises(sp.ShardplanError, match="overwritten its own source"):
        transfer.run()
    assert (place.take(own) == line[2 * [0, 2, 3, 1][rank] :][:2]).all()

    whole = place.give(0 * line)
    mine = whole[2 * rank :][:2]
    sides = zip((mine, whole), ("S(0)", "R"), strict=True)
    ends = ({"w": (shard, sp.Layout((8,), MESH, text))} for shard, text in sides)
    gather = sp.Transfer(*ends, place.group)
    for step in range(3):
        mine[...] = place.give(line[2 * rank :][:2] + step)
        gather.run()
        assert (place.take(whole) == line + step).all()


@pytest.mark.parametrize(
    "scenario",
    [
        full(experts_are_rebalanced),
        ghosts_are_added_to_their_owners,
        rows_shift_along_a_buffer,
        collectives_in_place_need_no_scratch,
        a_transfer_refuses_its_spoiled_source,
    ],
)
def test_on_every_rank(ranks, scenario):
    assert ranks.run(scenario) == [None] * 4


def test_experts_are_rebalanced_within_the_limit(nccl_path_workers):
    Four(nccl_path_workers, "cpu").run(experts_are_rebalanced)


def what_stays_is_not_written(place):
    """The slots that stay hold a mark in place of their values, which any write would replace."""
    old, new = (
        [[0, 0, 1], [1, 2, 2], [3, 2, 1], [0, 3, 3]],
        [[0, 0, 2], [3, 2, 2], [3, 1, 1], [1, 3, 3]],
    )
    stays = np.equal(old, new)[place.rank]
    stack = np.repeat(np.float32(old[place.rank]), 4).reshape(3, 4)
    stack[stays, 1] = -1 - np.flatnonzero(stays)
    before = stack.copy()
    sp.execute(sp.plan(stack_layout(old), stack_layout(new)), stack, stack, place.group)
    assert (stack[:, 0] == new[place.rank]).all()
    assert (stack[stays] == before[stays]).all()


def an_error_says_that_the_input_is_spoiled(place):
    boxes = [((0,), (2,)), ((2,), (4,))]
    ends = [sp.Layout.from_boxes((4,), {place.rank: own}) for own in (boxes, boxes[::-1])]
    plan, halves = sp.plan(*ends, float), np.split(np.arange(4.0), 2)
    with patch("shardplan.executor.arrays.torch._OnNumpyArrays.copies", side_effect=OSError):
        for out, is_spoiled in ((halves, True), (np.split(np.zeros(4), 2), False)):
            with pytest.raises(OSError) as caught:
                sp.execute(plan, halves, out, place.group)
            notes = getattr(caught.value, "__notes__", [])
            assert any("input is spoiled" in note for note in notes) == is_spoiled


def under_a_dispatch_mode(place):
    old, new = [[0, 1], [2, 3]] * 2, [[1, 0], [3, 0]] * 2
    boxes = ([[((e, 0), (e + 1, 4)) for e in own] for own in side] for side in (old, new))
    plan = sp.plan(*(sp.Layout.from_boxes((4, 4), dict(enumerate(b)), strict=False) for b in boxes))
    for mode in (nullcontext(), FlopCounterMode(display=False)):
        stack = torch.tensor(old[place.rank]).float()[:, None].repeat(1, 4)
        with mode:
            sp.execute(plan, list(stack.split(1)), list(stack.split(1)), place.group)
        assert stack[:, 0].tolist() == new[place.rank]


@pytest.mark.parametrize(
    "scenario",
    [what_stays_is_not_written, an_error_says_that_the_input_is_spoiled, under_a_dispatch_mode],
)
def test_on_gloo(workers, scenario):
    Four(workers, "numpy" if scenario is not under_a_dispatch_mode else "cpu").run(scenario)


def like_arrays_are_still_checked(place):
    """Each call has tensors with the shapes and strides of a call that went well."""
    swap = [((0,), (2,)), ((2,), (4,))]
    ends = (sp.Layout.from_boxes((4,), {place.rank: boxes}) for boxes in (swap, swap[::-1]))
    run = partial(sp.execute, sp.plan(*ends), group=place.group)
    line = torch.arange(8.0)
    run([line[:2], line[2:4]], [line[4:6], line[6:]])
    run([line[:2], line[2:4]], [line[1:3], line[3:5]])
    assert line.tolist() == [0, 2, 3, 0, 1, 3, 0, 1]
    with pytest.raises(sp.ShardplanError, match="same memory"):
        run([line[:2], line[2:4]], [line[4:6], line[5:7]])
    freed = torch.zeros(2)
    freed.untyped_storage().resize_(0)
    with pytest.raises(sp.ShardplanError, match="storage freed"):
        run([line[:2], line[2:4]], [line[4:6], freed])


def test_like_arrays_are_still_checked(workers):
    Four(workers, "cpu").run(like_arrays_are_still_checked)


def adjoints_of_expert_maps(rank, seeds):
    for seed in seeds:
        rng = random.Random(seed)
        slots = [*range(4), *rng.choices(range(4), k=rng.randint(1, 3))]
        rng.shuffle(slots)
        slots = slots if seed else [1, 2, 3, 0, 3]  # a cycle of copies, beside a saved summand
        ends = (sp.Layout.from_indices((4,), {rank: own}) for own in ([0, 1, 2, 3], slots))
        x = 10.0 ** torch.arange(len(slots))
        due = torch.zeros(4).index_add(0, torch.tensor(slots), x)
        sp.execute(sp.plan(*ends).adjoint(), x, x[:4])
        assert x[:4].equal(due), slots


def test_an_adjoint_in_place_keeps_what_it_has_saved(workers):
    workers.run(adjoints_of_expert_maps, range(40))
