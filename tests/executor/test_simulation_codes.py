"""What simulation codes need: Fortran order, NumPy's dtypes, halos, submatrices and DLPack."""

import itertools
import logging
import sys
import tracemalloc
import warnings
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.distributed.tensor.debug import CommDebugMode

import shardplan as sp
from shardplan.executor import member_of
from shardplan.executor.arrays.dlpack import DLPack
from shardplan.executor.arrays.numpy_kernels import indexed_copy
from shardplan.executor.lowering.program import IndexedCopy, strides_in
from shardplan.executor.lowering.selection import MESSAGES_ONLY
from shardplan.executor.runtime.executable import Executable

from cases import plan_of, problem_of, squeezed_plan
from four import Four
from on_backends import move
from oracle import Side, check_values
from programs import programs
from strategies import options, problems, sides_of, squeezes
from tiers import examples
from workers import each

POOLS = ["workers", "nccl_path_workers", "mpi_workers"]


@pytest.fixture(params=[pytest.param(pool, marks=pytest.mark.xdist_group(pool)) for pool in POOLS])
def four(request):
    return Four(request.getfixturevalue(request.param), "numpy")


# Fortran order


@examples(50)
@given(problems(), options(), squeezes(), st.booleans())
def test_any_problem_in_fortran_order(problem, chosen, squeeze, is_fortran):
    plan = sp.Plan.from_json(squeezed_plan(problem, squeeze, order="F", **chosen).to_json())
    sp.verify(plan)

    def run(inputs):
        results = move(None, plan, is_fortran, inputs)
        for own in results.values():
            assert np.all(each(lambda array: array.flags.f_contiguous, own))
        return results

    check_values(*sides_of(problem), problem["dtype"], run)


@pytest.mark.parametrize(
    ("src", "dst"), [("B(0)", "B(2)"), ("B(2)", "R"), ("B(0)", "R"), ("P", "S(1)"), ("P", "R")]
)
def test_fortran_order_on_real_ranks(four, src, dst):
    problem = problem_of([9, 8, 12], [4], src, dst)
    for kind, strided in (("numpy", False), ("cpu", False), ("cpu", True)):
        plan, backend = plan_of(problem, order="F"), four._replace(kind=kind)
        check_values(*sides_of(problem), "float32", lambda x: move(backend, plan, strided, x))  # noqa: B023


@pytest.mark.parametrize("limit", [None, "64KiB"])
@pytest.mark.parametrize(("src", "dst"), [(0, 1), (2, 0), (2, None)])
def test_fortran_order_is_c_order_with_the_dims_reversed(src, dst, limit):
    def planned(shape, dims, order):
        words = ("R" if dim is None else f"S({dim})" for dim in dims)
        return plan_of(problem_of(shape, [4], *words), order=order, memory_limit=limit)

    def phases(plan):
        executable = Executable(plan)
        strides = tuple(strides_in(plan.order, s) for s in sum(executable.shards(1), ()))
        return executable.program(1, strides, MESSAGES_ONLY).phases

    fortran = planned([32, 48, 64], (src, dst), "F")
    c = planned([64, 48, 32], (2 - src, None if dst is None else 2 - dst), "C")
    assert fortran.cost == c.cost and phases(fortran) == phases(c)


def test_plans_that_differ_only_in_order_or_sizes_keep_their_order():
    for order, sizes in itertools.product("CF", ([2, 3], [4, 5])):
        whole = np.arange(6.0 * sum(sizes)).reshape(-1, 6)
        plan = plan_of(
            problem_of(whole.shape, [2], f"S(0,sizes={sizes})", "S(1)", float), order=order
        )
        result = sp.simulate(plan, dict(enumerate(np.split(whole, sizes[:1]))))[1]
        assert np.array_equal(result, whole[:, 3:]) and result.flags[order]
    with pytest.raises(sp.ShardplanError, match="order 'K' is unknown"):
        plan_of(problem_of([4], [2], "S(0)", "R"), order="K")


def choosing_the_order(place):
    whole = np.arange(96.0).reshape(8, 12)
    ends = [sp.Layout(whole.shape, sp.Mesh([4]), f"S({dim})") for dim in (0, 1)]
    rows, columns = (np.split(whole, 4, dim)[place.rank] for dim in (0, 1))
    for order in "CF":
        held, out = rows.copy(order), np.zeros((8, 3), order=order)
        transfer = sp.Transfer({"u": (held, ends[0])}, {"u": (out, ends[1])}, place.group)
        transfer.run()
        assert transfer.plan.order == order and np.array_equal(out, columns)
    with pytest.raises(sp.ShardplanError, match="different plan"):
        plan = sp.plan(*ends, float, order="CF"[place.rank % 2])
        sp.execute(plan, held, group=place.group, check=True)

    member_of(place.group).world.logged_warnings.clear()
    counts = []
    with patch.object(logging.getLogger("shardplan"), "warning") as warning:
        for array, order in ((held, "F"), (rows, "C"), (held, "C"), (held, "C")):
            result = sp.execute(sp.plan(*ends, float, order=order), array, group=place.group)
            assert np.array_equal(result, columns)
            counts.append(warning.call_count)
    assert 'order="F"' in warning.call_args.args[0]
    fortran = sp.plan(*ends, float, order="F")
    tensor = torch.tensor(rows, requires_grad=True)
    result = sp.execute(fortran, tensor, group=place.group)
    (result * torch.tensor(columns)).sum().backward()
    assert result.stride() == (1, 8) and np.array_equal(tensor.grad, rows)
    return counts


def test_a_transfer_chooses_the_order_and_execute_names_the_remedy_once(four):
    assert four.run(choosing_the_order) == [[0, 0, 1, 1]] * 4


def under_a_dispatch_mode(place):
    whole = torch.arange(96.0).view(8, 12)
    plan = plan_of(problem_of([8, 12], [4], "S(0)", "S(1)"), order="F")
    with CommDebugMode():
        result = sp.execute(plan, whole.chunk(4)[place.rank], group=place.group)
    assert result.stride() == (1, 8) and torch.equal(result, whole.chunk(4, 1)[place.rank])


def test_a_traced_result_comes_in_fortran_order(workers):
    Four(workers, "cpu").run(under_a_dispatch_mode)


# dtypes

PARTICLE = [("id", "i8"), ("mass", "f4")]
AS_BYTES = [
    np.longdouble,
    np.clongdouble,
    np.dtype("f4").newbyteorder(),
    PARTICLE,
    np.dtype(PARTICLE, align=True),
    np.dtype([("at", ">f8", (3,)), ("tag", [("name", "S3")])]),
    "datetime64[ns]",
    "U5",
]


def noise(dtype, shape=(9, 7)):
    dtype = np.dtype(dtype)
    raw = np.random.default_rng(0).integers(0, 256, (*shape, dtype.itemsize), "u1")
    return raw.view(dtype).reshape(shape)


def raw(array):
    return array.view(f"V{array.itemsize}").tobytes()


def moving_numpys_dtypes(place):
    for dtype, (src, dst) in itertools.product(
        [float, complex, int, "f8", *AS_BYTES], [("B(0)", "B(1)"), ("B(1)", "R")]
    ):
        whole, plan = noise(dtype), plan_of(problem_of([9, 7], [4], src, dst, dtype))
        held = np.array_split(whole, 4, int(src[2]))[place.rank]
        due = whole if dst == "R" else np.array_split(whole, 4, 1)[place.rank]
        for out in (None, np.zeros(due.shape, whole.dtype)[::-1]):
            result = sp.execute(sp.Plan.from_json(plan.to_json()), held, out, place.group)
            assert result.dtype == whole.dtype and raw(result) == raw(due)
    whole = noise(PARTICLE)
    plan = plan_of(problem_of([9, 7], [1], "R", "R", PARTICLE, dst_mesh=[4]))
    result = sp.execute(plan, None if place.rank else whole.view(np.recarray), group=place.group)
    assert raw(result) == raw(whole)


def test_dtypes_as_numpy_users_write_them(four):
    four.run(moving_numpys_dtypes)


@pytest.mark.parametrize("limit", [None, 400])
def test_records_share_scratch_with_numbers(limit):
    dtypes = {"a": "S3", "b": "float64", "c": "V20", "d": "int16"}
    ends = [sp.Layout((9, 7), sp.Mesh([3]), f"B({dim})") for dim in (0, 1)]
    plan = sp.plan_many(dict.fromkeys(dtypes, ends), dtypes, memory_limit=limit)
    held = {name: dict(enumerate(np.split(noise(own), 3))) for name, own in dtypes.items()}
    for name, results in sp.simulate(plan, held).items():
        assert raw(results[2]) == raw(noise(dtypes[name])[:, 5:])
    for program in programs(plan, gapped=True):
        numbers = [one for one in program.allocations if one.dtype.kind != "bytes"]
        assert not any(one.start % one.dtype.size for one in numbers)


@pytest.mark.parametrize(
    ("src", "dtype", "message"),
    [
        *(("P", dtype, "moves as bytes") for dtype in AS_BYTES),
        *(("R", (dtype, float), "moves as bytes") for dtype in AS_BYTES),
        ("R", ("float32", ">f4"), "moves as bytes"),
        ("R", object, "Python objects"),
        ("R", [("name", "O")], "Python objects"),
        ("R", np.dtype("(3,)f8"), "add its dims"),
        ("R", np.dtype(PARTICLE)[["mass", "id"]], "out of order"),
        *(("R", name, "is unknown") for name in ("i4", "[(", "[1]", 4)),
    ],
)
def test_what_moves_as_bytes_is_neither_summed_nor_cast(src, dtype, message):
    with pytest.raises(sp.ShardplanError, match=message):
        plan_of(problem_of([4], [2], src, "S(0)", dtype))


def into_some_fields(place):
    plain = np.dtype([("x", "f8"), ("m", "f8")])
    for records in (
        np.zeros(4, plain),
        np.zeros(4, plain).view(np.recarray),
        np.zeros(8).view(plain),
    ):
        out = records[["x"]]
        plan = plan_of(problem_of([4], [4], "S(0)", "R", np.asarray(out).dtype))
        with pytest.raises(sp.ShardplanError, match="other fields would be overwritten"):
            sp.execute(plan, np.zeros(1, out.dtype), out, place.group)


def test_a_view_of_some_fields_is_no_output_on_mpi(mpi_workers):
    Four(mpi_workers, "numpy").run(into_some_fields)


# Halos and subarrays

FIELD = np.arange(11 * 10 * 3.0).reshape(11, 10, 3)


def cut(array, box, origin=0):
    return array[tuple(map(slice, *(np.subtract(corner, origin) for corner in box)))]


def halos_in_place(place):
    for grid, order, limit in [
        ((2, 2, 1), "C", None),
        ((4, 1, 1), "F", None),
        ((2, 2, 1), "F", 300),
    ]:
        at = np.array(np.unravel_index(place.rank, grid))
        own = FIELD.shape * at // grid, FIELD.shape * (at + 1) // grid
        halo = np.maximum(own[0] - 2, 0), np.minimum(own[1] + 2, FIELD.shape)
        ends = sp.layouts_from_boxes(own, halo, place.group, strict=False)
        plan = sp.plan(*ends, float, order=order, memory_limit=limit)
        padded = np.full(halo[1] - halo[0], np.nan, order=order)
        spy = patch.object(Executable, "program", autospec=True, side_effect=Executable.program)
        with spy as lowered:
            for step, array in enumerate([padded, padded, padded[::-1], torch.from_numpy(padded)]):
                cut(np.asarray(array), own, halo[0])[...] = cut(FIELD, own) + step
                sp.execute(plan, cut(array, own, halo[0]), array, place.group)
                assert np.array_equal(array, cut(FIELD, halo) + step)
        assert lowered.called
        for call in lowered.call_args_list:
            program = Executable.program(*call.args, **call.kwargs)
            copies = [one for p in program.phases for one in (*p.before, *p.during, *p.after)]
            written = sum(v.size for one in copies for v in one.targets if v.memory == 1)
            assert written <= padded.size - cut(FIELD, own).size

    # A periodic halo is more boxes, each with its view of the padded array.
    line, rank = np.arange(12.0), place.rank
    starts = (3 * rank - 1) % 12, 3 * rank, (3 * rank + 3) % 12
    boxes = [((start,), (start + size,)) for start, size in zip(starts, (1, 3, 1), strict=True)]
    ends = sp.layouts_from_boxes(boxes[1], boxes, place.group, strict=False)
    padded = np.pad(line[3 * rank :][:3], 1)
    sp.execute(sp.plan(*ends, float), padded[1:4], np.split(padded, [1, 4]), place.group)
    assert np.array_equal(padded, np.pad(line, 1, "wrap")[3 * rank :][:5])
    with pytest.raises(sp.ShardplanError, match="overlap"):
        sp.layouts_from_boxes(own, halo, place.group)


def test_a_halo_exchange_in_place(four):
    four.run(halos_in_place)


@examples(50)
@given(*[problems(pending_source=False, pending_target=False)] * 2, options(), st.randoms())
def test_a_copy_between_subarrays(first, second, chosen, random):
    assume(len(first["shape"]) == len(second["shape"]))
    sides = Side(first["shape"], first["src"]), Side(second["shape"], second["dst"])
    size = [
        random.randint(min(pair) // 2, min(pair))
        for pair in zip(*(s.shape for s in sides), strict=True)
    ]
    corners = [
        [random.randint(0, a - n) for a, n in zip(s.shape, size, strict=True)] for s in sides
    ]
    boxes = [(corner, [a + n for a, n in zip(corner, size, strict=True)]) for corner in corners]
    src, dst = (side.layout().subarray(*box) for side, box in zip(sides, boxes, strict=True))
    (held, a), (wanted, b) = (s.scatter_numbers("int32", n) for n, s in enumerate(sides))

    def views(layout, shards):
        return {
            rank: [
                array[(*at, ...)] for array, at in zip(own, layout.local_slices(rank), strict=True)
            ]
            if isinstance(own, list)
            else own[(*layout.local_slices(rank), ...)]
            for rank, own in shards.items()
        }

    plan = sp.Plan.from_json(sp.plan(src, dst, "int32", **chosen).to_json())
    results = sp.simulate(plan, views(src, held))
    for rank, own in views(dst, wanted).items():
        pairs = (
            zip(own, results[rank], strict=True)
            if isinstance(own, list)
            else [(own, results[rank])]
        )
        for view, result in pairs:
            view[...] = result
    b = b.copy()
    b[tuple(map(slice, *boxes[1]))] = a[tuple(map(slice, *boxes[0]))]
    assert np.array_equal(sides[1].gather(wanted, "int32"), b)


def test_a_subarray_must_fit_a_reduced_layout():
    with pytest.raises(sp.ShardplanError, match=r"does not fit shape \(4,\)"):
        sp.Layout((4,), sp.Mesh([2]), "S(0)").subarray([1], [5])
    with pytest.raises(sp.ShardplanError, match="is partial"):
        sp.Layout((4,), sp.Mesh([2]), "P").subarray([1], [3])


# Blocks that do not divide each other

UNEVEN_BLOCKS = [
    problem_of([300, 310], [2, 2], "C(0,13),C(1,11)", "C(0,14),C(1,12)", "float64"),
    problem_of([420, 440], [2, 2], "C(0,12),C(1,12)", "C(0,44),C(1,20)", "int16"),
    problem_of([170, 150, 3], [2, 2], "C(0,7),C(1,9)", "C(1,8),C(0,5)", "complex128"),
]


def indexed_copies(plan):
    phases = next(programs(plan)).phases
    work = [one for p in phases for one in (*p.before, *p.during, *p.after)]
    return [one for one in work if isinstance(one, IndexedCopy)]


@pytest.mark.parametrize("problem", UNEVEN_BLOCKS)
@pytest.mark.parametrize(("order", "squeeze"), [("C", 1), ("F", 1), ("F", 3)])
def test_uneven_blocks_take_one_copy_for_each_peer(problem, order, squeeze):
    plan = squeezed_plan(problem, squeeze, order=order)
    assert squeeze > 1 or len(indexed_copies(plan)) == 7
    backwards = lambda inputs: {rank: np.flip(np.flip(own).copy()) for rank, own in inputs.items()}  # noqa: E731
    for run in (
        lambda inputs: move(None, plan, False, inputs),
        lambda inputs: move(None, plan, True, inputs),
        lambda inputs: sp.simulate(plan, backwards(inputs)),
    ):
        check_values(*sides_of(problem), problem["dtype"], run)


@pytest.mark.parametrize(("kind", "strided"), [("numpy", False), ("numpy", True), ("cpu", True)])
def test_uneven_blocks_on_real_ranks(four, kind, strided):
    problem, backend = UNEVEN_BLOCKS[1], four._replace(kind=kind)
    plan = plan_of(problem)
    check_values(*sides_of(problem), "int16", lambda inputs: move(backend, plan, strided, inputs))


def test_long_strips_that_are_copied_in_bands():
    problem = problem_of([300, 1100], [2], "C(1,63)", "C(1,64)", "float64")
    check_values(*sides_of(problem), "float64", lambda x: sp.simulate(plan_of(problem), x))


# nvmath


def test_a_copy_by_index_at_an_odd_offset_takes_little_memory():
    ends = (sp.Layout((2048, 2048), sp.Mesh((2, 2)), f"C(0,{n}),C(1,{n})") for n in (36, 128))
    plan = sp.plan(*ends)
    copy = indexed_copies(plan)[0]
    work, (target, aligned) = np.arange(2**21 + 1, dtype="f4"), np.zeros((2, 2**21), "f4")
    indexed_copy(aligned, work[1:].copy(), copy)()
    tracemalloc.start()
    indexed_copy(target, work[1:], copy)()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**20 and target.any() and np.array_equal(target, aligned)


def test_a_result_that_its_library_would_narrow_stays_a_tensor():
    wide = torch.tensor([2**40])
    assert DLPack(lambda own: own.numpy().astype("int32"), None).for_the_caller(wide) is wide


def with_nvmaths_distributions(place):
    import nvmath.distributed
    from nvmath.distributed.distribution import (
        BlockCyclic,
        BlockNonCyclic,
        FullyReplicated,
        ProcessGrid,
    )
    from nvmath.distributed.process_group import MPIProcessGroup

    whole, rank, comm = np.arange(12 * 20.0).reshape(12, 20), place.rank, place.group

    def held(distribution):
        """Deal the blocks out as nvmath documents it, from its own coordinates for this rank."""
        if isinstance(distribution, FullyReplicated):
            return whole
        grid = distribution.process_grid
        blocks = distribution.block_sizes or np.array(whole.shape) // grid.shape
        place = grid._get_process_index(rank)[1:]
        dims = zip(whole.shape, blocks, grid.shape, distribution.first_process, place, strict=True)
        return whole[np.ix_(*((np.arange(n) // b + f) % p == i for n, b, p, f, i in dims))]

    # nvmath's own initialize() needs a GPU.
    context = SimpleNamespace(process_group=MPIProcessGroup(comm))
    with (
        patch.object(nvmath.distributed, "get_context", lambda: context),
        warnings.catch_warnings(action="ignore", category=DeprecationWarning),
    ):
        by_columns, by_rows = ProcessGrid.Layout.COL_MAJOR, ProcessGrid.Layout.ROW_MAJOR
        every = [
            BlockCyclic(ProcessGrid(shape=(2, 2), layout=by_columns), (5, 3)),
            BlockCyclic(ProcessGrid(shape=(2, 2), layout=by_rows), (5, 3), first_process=(1, 0)),
            BlockCyclic(ProcessGrid(shape=(2, 2), layout=by_columns), (7, 6), first_process=(0, 1)),
            BlockCyclic(ProcessGrid(shape=(4, 1)), (5, 2), first_process=(3, 0)),
            BlockCyclic(ProcessGrid(process_array=np.array([[2, 0], [1, 3]])), (1, 7)),
            BlockCyclic(ProcessGrid(shape=(1, 2), layout=by_columns, replication_factor=2), (4, 3)),
            BlockNonCyclic(ProcessGrid(shape=(1, 4)), first_process=(0, 1)),
            FullyReplicated(),
        ]
        for src, dst in itertools.pairwise([*every, every[0]]):
            ends = sp.layouts_from_boxes(src, dst, comm, local=held(src))
            assert ends[0] == sp.Layout(whole.shape, sp.Mesh([4]), src)
            assert [ends[0].local_shape(r) for r in range(4)] == [
                src.shape(r, whole.shape) for r in range(4)
            ]
            assert np.array_equal(
                sp.execute(sp.plan(*ends, float), held(src), group=comm), held(dst)
            )
            out = np.zeros(dst.shape(rank, whole.shape), order="F")
            sp.Transfer({"a": (held(src), src)}, {"a": (out, dst)}, comm).run()
            assert np.array_equal(out, held(dst))
        for message, call in {
            "does not divide": lambda: sp.Layout((12, 21), sp.Mesh([4]), every[6]),
            "for 4 ranks, not 2": lambda: sp.Layout((12, 20), sp.Mesh([2]), every[0]),
            "an axis for each dim": lambda: sp.layouts_from_boxes(*every[:2], comm, local=whole[0]),
            "Rank 0 holds": lambda: sp.layouts_from_boxes(*every[:2], comm, local=whole[:6]),
            "disagree": lambda: sp.layouts_from_boxes(every[rank], every[0], comm, shape=(8, 8)),
        }.items():
            with pytest.raises(sp.ShardplanError, match=message):
                call()


def test_nvmaths_distributions_on_mpi(mpi_workers):
    Four(mpi_workers, "numpy").run(with_nvmaths_distributions)


# DLPack


class Foreign:
    """An array of another library, which speaks DLPack and little else."""

    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __array_namespace__(self):
        return sys.modules[__name__]


def from_dlpack(tensor):
    return Foreign(np.from_dlpack(tensor))


def speaking_dlpack(place):
    whole = np.arange(96.0).reshape(8, 12)
    ends = [sp.Layout(whole.shape, sp.Mesh([4]), f"S({dim})") for dim in (0, 1)]
    rows, columns = (np.split(whole, 4, dim)[place.rank] for dim in (0, 1))
    plan, group = sp.plan(*ends, float, order="F"), place.group
    handle = sp.execute(plan, Foreign(rows), group=group, async_op=True)
    named = sp.execute(sp.plan_many({"u": ends}, float), {"u": Foreign(rows)}, group=group)
    for result in (sp.execute(plan, Foreign(rows), group=group), handle.wait(), named["u"]):
        assert type(result) is Foreign and np.array_equal(result.array, columns)
    assert handle.wait() is handle.wait() and handle.wait().array.flags.f_contiguous

    out = Foreign(np.zeros((8, 6))[:, ::2])
    assert sp.execute(plan, Foreign(rows), out, group) is out
    assert np.array_equal(out.array, columns)
    transfer = sp.Transfer({"u": (Foreign(rows), ends[0])}, {"u": (out, ends[1])}, group)
    rows += 1  # seen only if nothing was copied
    transfer.run()
    assert np.array_equal(out.array, np.split(np.arange(1.0, 97).reshape(8, 12), 4, 1)[place.rank])
    assert sp.layout_from_local(Foreign(rows), "S(0)", group=group) == ends[0]

    for message, arguments in {
        "negative stride": (Foreign(rows[::-1]), None),
        "read-only": (Foreign(rows), Foreign(np.broadcast_to(np.zeros((8, 3)), (8, 3)))),
        "DLPack cannot share": (Foreign(rows.astype(">f8")), None),
    }.items():
        with pytest.raises(sp.ShardplanError, match=message):
            sp.execute(plan, *arguments, group, check=True)


def test_arrays_that_speak_dlpack(four):
    four.run(speaking_dlpack)
