"""Problems of real sizes: many boxes, ranges, tensors and shapes, and new sizes at every step."""

import gc
import json
import pickle
import random
import re
import sys
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardplan as sp
from shardplan.executor import Capabilities, Communicator
from shardplan.executor.lowering.aliasing import Extent, check_aliasing
from shardplan.executor.runtime.executable import Executable
from shardplan.executor.runtime.simulate import Simulated
from shardplan.ir.geometry.dim_overlap import shared_indices

from tiers import examples

H100 = sp.Topology.preset("h100")


def bisected(count, side, rng):
    """A k-d decomposition of a cube, as lower and upper corners."""
    boxes, dim = [((0, 0, 0), (side,) * 3)], 0

    def put(corner, at):
        return (*corner[:dim], at, *corner[dim + 1 :])

    while len(boxes) < count:
        cuts = [lo[dim] + int((hi[dim] - lo[dim]) * rng.uniform(0.35, 0.65)) for lo, hi in boxes]
        pairs = zip(boxes, cuts, strict=True)
        boxes = [half for (lo, hi), at in pairs for half in ((lo, put(hi, at)), (put(lo, at), hi))]
        dim = (dim + 1) % 3
    return boxes


def shared_by_brute_force(held, wanted):
    (a_low, a_high), (b_low, b_high) = (np.array(own).transpose(1, 0, 2) for own in (held, wanted))
    lengths = np.minimum(a_high[:, None], b_high) - np.maximum(a_low[:, None], b_low)
    return np.maximum(lengths, 0).prod(axis=2)


@pytest.mark.parametrize("ranks", [1024, 5])
def test_many_boxes_send_just_their_overlaps(ranks):
    boxes = [bisected(1024, 4096, random.Random(seed)) for seed in (0, 1)]
    ends = (
        sp.Layout.from_boxes((4096,) * 3, {r: own[r::ranks] for r in range(ranks)}) for own in boxes
    )
    plan, owner = sp.plan(*ends, "uint8", objective="bytes"), np.arange(1024) % ranks
    crossing = shared_by_brute_force(*boxes) * (owner[:, None] != owner)
    assert plan.cost.total_bytes == plan.floor.total_bytes == crossing.sum()
    sent = sp.study.per_rank(plan).sent_bytes
    assert len(plan.steps) > 1 or list(sent) == np.bincount(owner, crossing.sum(axis=1)).tolist()


def test_many_boxes_arrive():
    boxes = [bisected(2048, 128, random.Random(seed)) for seed in (2, 3)]
    full = np.arange(128**3, dtype="int32").reshape((128,) * 3)
    ends = (sp.Layout.from_boxes(full.shape, {r: own[r::3] for r in range(3)}) for own in boxes)
    held, wanted = (
        {r: [full[tuple(map(slice, *b))] for b in own[r::3]] for r in range(3)} for own in boxes
    )
    np.testing.assert_equal(sp.simulate(sp.plan(*ends, "int32"), held), wanted)


def test_fourteen_thousand_row_ranges():
    owners, ends = [], []
    for rng in map(random.Random, (0, 1)):
        cuts = [0, *sorted(rng.sample(range(1, 10**6), 13_999)), 10**6]
        ranks, boxes = [rng.randrange(4) for _ in cuts[1:]], {}
        for rank, start, stop in zip(ranks, cuts, cuts[1:], strict=False):
            boxes.setdefault(rank, []).append(((start,), (stop,)))
        ends.append(sp.Layout.from_boxes((10**6,), boxes))
        owners.append(np.repeat(ranks, np.diff(cuts)))
    assert sp.plan(*ends, "uint8").cost.total_bytes == (owners[0] != owners[1]).sum()


RANGES = st.tuples(st.integers(0, 40), st.integers(1, 9), st.integers(1, 60), st.integers(0, 9))


@examples(400)
@given(RANGES, RANGES)
def test_strided_ranges_share_what_their_sets_do(first, second):
    rows = [[0, start, n, blocks, n + gap] for start, n, blocks, gap in (first, second)]
    a, b = ({s + k * step + i for k in range(m) for i in range(n)} for _, s, n, m, step in rows)
    ranges = np.array(rows)
    assert shared_indices(ranges, np.array([0]), ranges, np.array([1])) == len(a & b)


def test_cyclic_layouts_on_coprime_meshes():
    size, period = 10**8, 255 * 256
    plan = sp.plan(*(sp.Layout((size,), sp.Mesh((n,)), "C(0)") for n in (255, 256)), "uint8")
    kept = size // period * 255 + min(size % period, 255)
    assert plan.floor.total_bytes == size - kept


def test_too_many_overlaps_or_bytes_are_refused():
    with pytest.raises(sp.ShardplanError, match=r"overlaps .* above the limit"):
        sp.plan(*(sp.Layout((5760**2,), sp.Mesh((5760,)), text) for text in ("C(0)", "S(0)")))
    one, many = (sp.Layout((2**22, 2**22), sp.Mesh((n,)), "R") for n in (1, 2**17))
    with pytest.raises(sp.ShardplanError, match="bytes that one rank moves"):
        sp.plan(one, many, "float64")
    two = sp.Layout((2**22, 2**22), sp.Mesh((2,)), "R")
    with pytest.raises(sp.ShardplanError, match="bytes that one rank moves"):
        sp.plan_many(dict.fromkeys(map(str, range(2**13 + 1)), (one, two)), "complex128")


def experts(layers, count, trainers=4, rows=8):
    tensors = {}
    for expert in range(count):
        for name, shape in {"up": (rows, 6), "down": (6, rows)}.items():
            servers = sp.Mesh((2,), ranks=[trainers + expert % 2, trainers + 2 + expert % 2])
            ends = sp.Layout(shape, sp.Mesh((trainers,)), "S(0)"), sp.Layout(shape, servers, "R")
            tensors |= {f"layers.{layer}.experts.{expert}.{name}": ends for layer in range(layers)}
    return tensors


def test_a_mixture_of_140_544_tensors_is_saved_and_opened():
    tensors = experts(61, 1152, rows=2048)
    plan = sp.plan_many(tensors, "bfloat16", H100)
    text = plan.to_json()
    opened = sp.Plan.from_json(text)
    assert len(opened.tensors) == len(tensors) == 140_544 and opened.to_json() == text
    assert opened.cost.total_bytes == len(tensors) * 2 * (2048 * 6 * 2) and len(text) < 2**24


@pytest.mark.parametrize("memory_limit", [None, 4000])
@pytest.mark.parametrize("most_at_once", [0, 2**15])
def test_repeated_blocks_are_right_and_priced_right(memory_limit, most_at_once):
    tensors = experts(37, 3) | {"embed": experts(1, 1, rows=40)["layers.0.experts.0.up"]}
    with (
        patch.multiple("shardplan.planner.pipeline", _MOST_TO_PLACE=50, _BLOCK=20),
        patch("shardplan.ir.records._MOST_AT_ONCE", most_at_once),
        patch("shardplan.ir.plan._PLAIN_BYTES", 0),
    ):
        planned = sp.plan_many(tensors, "int32", memory_limit=memory_limit)
        plan = sp.Plan.from_json(text := planned.to_json())
        repriced = sp.Plan.from_json(re.sub(r'"seconds":[^,}]+', '"seconds":7.0', text))
    sp.verify(repriced)
    assert repriced.cost.seconds == pytest.approx(planned.cost.seconds)
    assert "records" in json.loads(text) and plan == planned == pickle.loads(pickle.dumps(plan))
    plain = sp.Plan.from_json(plan.model_dump_json())
    assert Executable(plain).digest == Executable(plan).digest and plain == plan
    sp.verify(plan)
    full = {
        name: np.random.default_rng(n).integers(99, size=ends[0].shape, dtype="int32")
        for n, (name, ends) in enumerate(tensors.items())
    }
    rows = {name: -(-len(whole) // 4) for name, whole in full.items()}
    held = {n: {r: full[n][r * rows[n] :][: rows[n]] for r in range(4)} for n in tensors}
    due = {name: dict.fromkeys(ends[1].ranks, full[name]) for name, ends in tensors.items()}
    np.testing.assert_equal(sp.simulate(plan, held), due)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("step_records", [99]),
        ("moved", [[99]]),
        ("starts", []),
        ("layouts", []),
        ("steps", [{"moves": 1}]),
    ],
)
def test_damaged_records_are_refused(field, value):
    with patch("shardplan.ir.plan._PLAIN_BYTES", 0):
        data = json.loads(sp.plan_many(dict.fromkeys("ab", experts(1, 1).popitem()[1])).to_json())
    data["records"][field] = value
    with pytest.raises(sp.ShardplanError, match="record"):
        sp.Plan.from_json(json.dumps(data))


def test_a_plan_too_large_to_open_is_not_saved():
    plan = sp.plan_many(experts(2, 2))
    for name in ("plan.MAX_FILE_BYTES", "serialize.MAX_SHARDS_IN_A_FILE"):
        with patch(f"shardplan.ir.{name}", 10), pytest.raises(sp.ShardplanError, match="limit"):
            plan.to_json()


def test_many_shapes_on_many_ranks_share_a_search():
    train, serve = sp.Mesh((128, 8)), sp.Mesh((32, 8), ranks=range(1024, 1280))
    shapes = [(4096 + 8 * n, 1024) for n in range(110)]
    tensors = {
        str(s): (sp.Layout(s, train, "_S(0,8),S(0)"), sp.Layout(s, serve, "R,S(0)")) for s in shapes
    }
    search = sp.planner.routes.RouteSearch
    with patch.object(search, "run", autospec=True, side_effect=search.run) as run:
        plan = sp.plan_many(tensors, "bfloat16", H100)
    assert run.call_count == 1
    assert plan.cost.total_bytes == sum(32 * rows * 1024 * 2 for rows, _ in shapes)


def extent_of(view):
    strides = tuple(stride // view.itemsize for stride in view.strides)
    return Extent.of(view.ctypes.data, view.shape, strides, view.itemsize)


def test_interleaved_views_are_told_apart_without_trying_pairs():
    room = np.zeros((6, 40, 50), "float32")
    views = [room[:, row, column] for row in range(40) for column in range(50)]
    with patch.object(np, "shares_memory", side_effect=AssertionError):
        check_aliasing(list(map(extent_of, views)), ["view"] * len(views))


SLICES = st.tuples(*[st.slices(6)] * 3)


@examples(200)
@given(st.lists(SLICES, min_size=2, max_size=4), st.integers(0, 35))
def test_views_are_refused_just_if_they_share_an_element(slices, shift):
    numbers = np.arange(300)[shift:][:216].reshape(6, 6, 6)
    views = [numbers[own] for own in slices]
    taken = np.concatenate([view.ravel() for view in views])
    check = partial(check_aliasing, list(map(extent_of, views)), ["view"] * len(views))
    if len(set(taken)) == len(taken):
        check()
    else:
        with pytest.raises(sp.ShardplanError, match="same memory"):
            check()


def communicator_of_rank_0():
    transport = Simulated({}, 0)
    transport.size = 3
    return Communicator(transport)


@pytest.mark.full
def test_memory_stays_flat_over_new_sizes():
    rng, communicator, blocks = random.Random(0), communicator_of_rank_0(), []
    for _ in range(3):
        for _ in range(1500):
            rows = rng.randrange(4, 10**6)
            ends = (sp.Layout((rows, 4), sp.Mesh((2,)), text) for text in ("S(0)", "S(1)"))
            executable = communicator.executable(sp.plan(*ends))
            executable.program(0, ((4, 1), (2, 1)), Capabilities())
        gc.collect()
        blocks.append(sys.getallocatedblocks())
    assert blocks[2] - blocks[1] < 1000
