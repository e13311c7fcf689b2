"""One table of destinations, good and bad, through Transfer, load and Subscriber.

Each case returns a rank's `dst`, and pairs of a tensor and the values that it must then hold.
"""

from functools import partial

import numpy as np
import pytest
import torch
from nvmath.distributed.distribution import Slab
from safetensors.torch import save_file
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard

import shardplan as sp

from entry_points import by_pull, by_transfer, once
from workers import device_mesh, subgroup

A = torch.arange(8 * 12.0).view(8, 12)
B = -A - 1
FOUR = sp.Mesh((4,))
WHOLE = (0, 0), (8, 12)


def layout(text, shape=A.shape, mesh=FOUR):
    return sp.Layout(tuple(shape), mesh, text)


def both(part, where, dtype=torch.float32):
    """Both tensors, of which `part` picks this rank's elements."""
    dst = {name: (torch.zeros_like(part(A), dtype=dtype), where) for name in "ab"}
    return dst, [(dst["a"][0], part(A).to(dtype)), (dst["b"][0], part(B).to(dtype))]


def columns(rank):
    return both(lambda full: full.chunk(4, 1)[rank], layout("S(1)"))


def strided_rows_in_float64(rank):
    return both(lambda full: full[rank::4], layout("C(0)"), torch.float64)


def a_dtype_for_each_rank(rank):
    dtype = (torch.float32, torch.bfloat16)[rank % 2]
    return both(lambda full: full[rank::4], layout("C(0)"), dtype)


def half_of_the_tensor(rank):
    return both(lambda full: full[rank : rank + 1], ((rank, 0), (rank + 1, 12)))


def boxes_that_overlap(rank):
    return both(lambda full: full[rank : rank + 5], ((rank, 0), (rank + 5, 12)))


def a_slab(rank):
    return both(lambda full: full.chunk(4, 1)[rank], Slab(1))


def boxes_beside_a_layout(rank):
    if rank < 2:
        return both(lambda full: full.chunk(2)[rank], layout("S(0)", mesh=sp.Mesh((2,))))
    return both(lambda full: full[1:6, 2:], ((1, 2), (6, 12)))


def nothing_on_some_ranks(rank):
    return both(lambda full: full, WHOLE) if rank == 2 else ({}, [])


def a_partial_sum(rank):
    """The summands are not fixed, so the test adds them up."""
    return {name: (torch.full_like(A, 7), layout("P")) for name in "ab"}, None


def numpy_arrays(rank):
    dst = {name: (np.zeros((8, 3), "float32"), layout("S(1)")) for name in "ab"}
    pairs = zip(dst.values(), (A, B), strict=True)
    return dst, [(torch.from_numpy(own), full.chunk(4, 1)[rank]) for (own, _), full in pairs]


def dtensors(rank):
    local = {name: torch.zeros(8, 6) for name in "ab"}
    placements = [Replicate(), Shard(1)]
    dst = {n: DTensor.from_local(t, device_mesh((2, 2)), placements) for n, t in local.items()}
    return dst, [(local["a"], A.chunk(2, 1)[rank % 2]), (local["b"], B.chunk(2, 1)[rank % 2])]


def module(shape=A.shape, device="cpu"):
    return nn.ParameterDict({name: torch.zeros(shape, device=device) for name in "ab"})


def a_module(rank):
    model = module()
    return model, [(model["a"], A), (model["b"], B)]


def a_loader(rank):
    fused = torch.zeros(4, 12, dtype=torch.bfloat16)

    def load_weights(pairs):
        for name, whole in pairs:
            part = whole.chunk(4)[rank]
            # Arithmetic cannot be traced, so one rank takes the tensor whole, in its own dtype.
            fused.chunk(2)[name == "b"].copy_(part * 1 if (rank, name) == (3, "b") else part)

    return load_weights, [(fused, torch.cat([A.chunk(4)[rank], B.chunk(4)[rank]]).bfloat16())]


def tied_with_one_name_in_the_source(rank):
    dst, expected = columns(rank)
    return dst | {"head": dst["a"]}, expected


def changed(change):
    def case(rank):
        dst, _ = columns(rank)
        return change(dst, rank) or dst, None

    return case


def without(name, ranks=range(4)):
    return changed(lambda dst, rank: rank in ranks and not dst.pop(name))


def with_b(make, ranks=range(4)):
    return changed(lambda dst, rank: rank in ranks and dst | {"b": make(dst)})


GOOD = [
    columns,
    strided_rows_in_float64,
    a_dtype_for_each_rank,
    half_of_the_tensor,
    boxes_that_overlap,
    a_slab,
    boxes_beside_a_layout,
    nothing_on_some_ranks,
    a_partial_sum,
    numpy_arrays,
    dtensors,
    a_module,
    a_loader,
    tied_with_one_name_in_the_source,
]
BAD = {
    "'bb' is in dst but not in the source (did you mean b?)": changed(
        lambda dst, _: {"a": dst["a"], "bb": dst["b"]}
    ),
    "'b' is in the source but in no rank's dst": without("b"),
    "Tensor 'b' of dst: Rank 2 does not pass its shard": without("b", [2]),
    "No rank's dst takes any of ['a', 'b']": lambda rank: ({}, None),
    "'a' and 'b' are tied in dst, but not in the source": with_b(lambda dst: dst["a"]),
    "On rank 1: Tensor 'b' of dst lies in the same memory as tensor 'a'": with_b(
        lambda dst: (dst["a"][0][:4], ((0, 0), (4, 3))), [1]
    ),
    "It has shape (4, 12), but its source (8, 12)": with_b(
        lambda _: (torch.zeros(4, 3), layout("S(1)", (4, 12)))
    ),
    "It has shape (8, 6), but its source (8, 12)": lambda rank: (module((8, 6)), None),
    "On rank 3: Tensor 'b' of dst: Its shard has shape (7, 3)": with_b(
        lambda dst: (torch.zeros(7, 3), dst["b"][1]), [3]
    ),
    "does not fit shape (8, 12)": with_b(lambda _: (torch.zeros(9, 12), ((0, 0), (9, 12)))),
    "Rank 4 does not pass its shard": with_b(
        lambda _: (torch.zeros(1, 12), layout("S(0)", mesh=sp.Mesh((8,))))
    ),
    "may share memory": with_b(lambda _: (torch.zeros(1).expand(8, 12), WHOLE)),
    "It has no memory": with_b(lambda _: (torch.zeros(8, 12, device="meta"), WHOLE)),
    "a tensor at only one end": with_b(lambda _: 5),
    "which is not a mapping": lambda rank: (5, None),
}
CASES = {case.__name__: case for case in GOOD} | BAD


def outcomes(rank, key, path):
    """For each entry point, its error, or else the summands of a partial tensor."""
    group, _ = subgroup(0, 1, 2, 3), device_mesh((2, 2))
    if rank >= 4:
        return None
    found = []
    for way in (by_transfer, by_pull, None):
        convert = torch.Tensor.numpy if key == "numpy_arrays" else partial(torch.clone)
        held = {"a": A.chunk(4)[rank], "b": B.chunk(4)[rank]}
        src = {name: (convert(own), layout("S(0)")) for name, own in held.items()}
        dst, expected = CASES[key](rank)
        try:
            once(way, src, dst, group) if way else sp.load(path, dst, group)
        except sp.ShardplanError as error:
            found.append(str(error))
            continue
        assert all(torch.equal(*pair) for pair in expected or ()), way
        found.append(dst["a"][0].numpy() if expected is None else None)
    return found


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("destinations") / "model.safetensors"
    save_file({"a": A, "b": B}, path)
    return path


@pytest.mark.parametrize("case", GOOD)
def test_a_good_destination_gets_its_values_every_way(workers, checkpoint, case):
    for by_rank in zip(*workers.run(outcomes, case.__name__, checkpoint)[:4], strict=True):
        if case is a_partial_sum:
            np.testing.assert_array_equal(sum(by_rank), A.numpy())
        else:
            assert by_rank == (None,) * 4


@pytest.mark.parametrize("message", BAD)
def test_a_bad_destination_gets_the_same_error_every_way(workers, checkpoint, message):
    (error,) = {one for own in workers.run(outcomes, message, checkpoint)[:4] for one in own}
    assert message in error


@pytest.mark.parametrize("changed_at", [None, 0, 95])
def test_a_checkpoint_may_store_a_tied_weight_twice(tmp_path, changed_at):
    head, weight = A.clone(), torch.zeros_like(A)
    if changed_at is not None:
        head.view(-1)[changed_at] += 1
    save_file({"embed": A, "head": head}, tmp_path / "model.safetensors")
    dst = dict.fromkeys(["embed", "head"], (weight, WHOLE))
    if changed_at is None:
        assert torch.equal(sp.load(tmp_path, dst)["head"][0], A)
        return
    with pytest.raises(sp.ShardplanError, match="tied in dst, but not in the source"):
        sp.load(tmp_path, dst)
    assert not weight.any()
