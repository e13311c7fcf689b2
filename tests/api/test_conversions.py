"""`converted`. Expected values come from calling the same function on whole tensors."""

import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import Phase, given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import shardplan as sp

import chains
from chains import chain, function_of, numbered
from engines import in_blocks
from entry_points import by_load, by_pull, by_transfer, every_way, once, repeatedly
from oracle import Side
from strategies import grids, in_boxes, on_mesh
from tiers import examples
from workers import device_mesh, scattered_empty, subgroup

FORWARDS = [*chains.ONE_TO_ONE, chains.repeated, chains.sliced, chains.cast]
BACKWARDS = [*chains.ONE_TO_ONE, chains.sliced]
OLD = -7.0


def ramp(*shape):
    return torch.arange(1.0, np.prod(shape) + 1).view(shape).float()


def same(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert torch.equal(found[name], tensor), name


def like(tensors, dtype=None):
    return {n: torch.full(t.shape, OLD, dtype=dtype or t.dtype) for n, t in tensors.items()}


def taken_back(mine, theirs):
    """What a destination holds once it has taken `theirs`, whose elements name their places."""
    values = torch.cat([tensor.flatten() for tensor in theirs.values()])
    return {name: t.where(torch.isin(t, values), OLD) for name, t in mine.items()}


@given(st.integers(0, 10**6))
@examples(400, quick=30)
def test_a_random_chain_in_one_process(seed):
    shapes, text = chain(seed, FORWARDS)
    mine, convert = numbered(shapes), function_of(text)
    theirs = convert(mine)
    if not any((tensor > 0).any() for tensor in theirs.values()):
        return
    same(sp.Transfer(sp.converted(mine, convert), like(theirs)).run(), theirs)
    with tempfile.TemporaryDirectory() as folder:
        save_file(mine, Path(folder, "model.safetensors"))
        same(sp.load(sp.converted(folder, convert), like(theirs)), theirs)
    engine = like(theirs)

    def load_weights(pairs):
        for name, tensor in convert(dict(pairs)).items():
            engine[name].copy_(tensor)

    assert (
        "Sent whole" not in once(by_transfer, mine, load_weights, strict=False) or "double" in text
    )
    same(engine, theirs)


@st.composite
def sharded_chains(draw, operations):
    shapes, text = chain(draw(st.integers(0, 10**6)), operations)
    theirs, grid = function_of(text)(numbered(shapes)), draw(grids(4))

    def specs(tensors):
        return {
            name: draw(on_mesh(t.shape, grid, []) | on_mesh(t.shape, draw(grids(4)), []))
            if draw(st.integers(0, 3))
            else draw(in_boxes(t.shape, 4))
            for name, t in tensors.items()
        }

    return shapes, text, specs(numbered(shapes)), specs(theirs)


def shards_of(rank, tensors, specs, make=torch.clone):
    pairs = {}
    for name, whole in tensors.items():
        side = Side(whole.shape, specs[name])
        own = (torch.tensor(one.of(whole.numpy())) for one in side.shards if one.rank == rank)
        if shards := list(map(make, own)):
            pairs[name] = shards, side.layout()
    return pairs


def scattered(shard):
    return scattered_empty(shard.shape, shard.dtype).copy_(shard)


def check_shards(found, expected):
    for name, (shards, _) in expected.items():
        for one, other in zip(found[name][0], shards, strict=True):
            assert torch.equal(one, other), name


def run_a_chain(rank, case, is_forwards):
    group = subgroup(0, 1, 2, 3)
    shapes, text, my_specs, their_specs = case
    mine, convert = numbered(shapes), function_of(text)
    theirs = {name: tensor.contiguous() for name, tensor in convert(mine).items()}
    if rank >= 4 or not any((tensor > 0).any() for tensor in theirs.values()):
        return None
    make, sent = (torch.clone, scattered)[len(text) % 2], None
    for way in (by_transfer, by_pull, by_load):
        if is_forwards:
            held, expected = shards_of(rank, mine, my_specs, make), theirs
            found = dst = shards_of(rank, like(theirs), their_specs, make)
            src, options = sp.converted(held, convert), {}
        else:
            src, expected = shards_of(rank, theirs, their_specs, make), taken_back(mine, theirs)
            found = shards_of(rank, like(mine), my_specs, make)
            left = [name for name, tensor in expected.items() if (tensor == OLD).any()]
            dst, options = sp.converted(found, convert), {"keep": left}
        if way is by_transfer:
            transfer = sp.Transfer(src, dst, group, **options)
            transfer.run()
            sent = transfer.plan.cost.total_bytes, transfer.plan.floor.total_bytes
        elif way is by_load and is_forwards:
            with tempfile.TemporaryDirectory() as folder:
                save_file(mine, Path(folder, "model.safetensors"))
                sp.load(sp.converted(folder, convert), dst, group)
        else:
            once(way, theirs if way is by_load else src, dst, group, **options)
        check_shards(found, shards_of(rank, expected, their_specs if is_forwards else my_specs))
    return sent


def least_bytes(sources, source_specs, targets, target_specs):
    """Count the elements that ranks lack, by their values, which are all different."""
    holders, total = defaultdict(set), 0
    for name, whole in sources.items():
        for shard in Side(whole.shape, source_specs[name]).shards:
            holders[shard.rank].update(shard.of(whole.numpy()).ravel().tolist())
    for name, whole in targets.items():
        for shard in Side(whole.shape, target_specs[name]).shards:
            values = shard.of(whole.numpy()).ravel().tolist()
            total += sum(value > 0 and value not in holders[shard.rank] for value in values)
    return total * 4


@given(sharded_chains(FORWARDS))
@examples(60, quick=5, phases=[Phase.generate])
def test_a_random_chain_as_a_source(workers, case):
    shapes, text, my_specs, their_specs = case
    sent = workers.run(run_a_chain, case, True)[0]
    # Padding and wider dtypes travel too, where the destination's rank has no source.
    if sent and "double" not in text:
        mine = numbered(shapes)
        assert (
            sent[0] == sent[1] == least_bytes(mine, my_specs, function_of(text)(mine), their_specs)
        )


@given(sharded_chains(BACKWARDS))
@examples(60, quick=5, phases=[Phase.generate])
def test_a_random_chain_as_a_destination(workers, case):
    shapes, text, my_specs, their_specs = case
    if sent := workers.run(run_a_chain, case, False)[0]:
        mine = numbered(shapes)
        theirs = function_of(text)(mine)
        wanted = taken_back(mine, theirs)
        assert sent[0] == sent[1] == least_bytes(theirs, their_specs, wanted, my_specs)


def for_rope(tensors):
    return {"q": tensors["wq"].view(64, 64, 2, 8).transpose(1, 2).reshape(8192, 8)}


def by_an_index_for_rope(tensors):
    return {"q": tensors["wq"][torch.arange(8192).view(64, 64, 2).transpose(1, 2).flatten()]}


def spread(tensors, mesh, *placements):
    return {
        name: distribute_tensor(tensor.clone(), mesh, placements, src_data_rank=None)
        for name, tensor in tensors.items()
    }


def boxes_in(transfer):
    ends = (end.layout for one in transfer.plan.tensors for end in (one.source, one.target))
    return max(len(layout.local_boxes(rank)) for layout in ends for rank in layout.ranks)


def rows_stay_strided(rank):
    mesh, group = device_mesh((3,)), subgroup(0, 1, 2)
    mine = {"wq": ramp(8192, 8)}
    for convert in (for_rope, by_an_index_for_rope) if rank < 3 else ():
        theirs = convert(mine)
        src, dst = spread(mine, mesh, Shard(0)), spread(like(theirs), mesh, Shard(0))
        back = spread(like(mine), mesh, Shard(0))
        for ends in ((sp.converted(src, convert), dst), (dst, sp.converted(back, convert))):
            transfer = sp.Transfer(*ends, group)
            transfer.run()
            assert boxes_in(transfer) <= 7
        pulled = spread(like(mine), mesh, Shard(0))
        once(by_pull, dst, sp.converted(pulled, convert), group)
        for found in (back, pulled):
            assert torch.equal(found["wq"].to_local(), src["wq"].to_local())
        assert torch.equal(dst["q"].to_local(), theirs["q"].chunk(3)[rank])


def a_mesh_layout_stays_one(rank):
    def convert(t):
        q, k = t["qk"].chunk(2, 1)
        return {"q": q.t(), "heads": k.unflatten(0, (4, 4)), "sum": t["grad"].t()}

    mesh, mine = device_mesh((2, 4)), {"qk": ramp(16, 6), "grad": 4 * ramp(4, 8)}
    src = spread({"qk": mine["qk"]}, mesh, Replicate(), Shard(0))
    src["grad"] = DTensor.from_local(ramp(4, 8), mesh, [Replicate(), Partial()])
    theirs = convert(mine)
    dst = spread(like(theirs), mesh, Replicate(), Replicate())
    transfer = sp.Transfer(sp.converted(src, convert), dst)
    transfer.run()
    same({name: tensor.to_local() for name, tensor in dst.items()}, theirs)
    layouts = {tensor.name: str(tensor.source.layout) for tensor in transfer.plan.tensors}
    assert layouts == {"q": "R,S(1)", "heads": "R,S(0)", "sum": "R,P(sum)"}
    with pytest.raises(sp.ShardplanError, match=r"'grad' of src is partial.*reduce it first"):
        sp.Transfer(sp.converted(src, lambda t: {"q": torch.cat([t["grad"], t["grad"]])}), {})


def experts_of_all_ranks_are_stacked(rank):
    """Half of the ranks each list one expert, and the others have no source at all."""

    def convert(t):
        return {"stack": torch.stack([t[f"expert{n}"] for n in range(4)])}

    src = sp.converted({f"expert{rank}": ramp(2, 3) + rank}, convert) if rank < 4 else None
    dst = None if rank < 4 else {"stack": torch.zeros(4, 2, 3)}
    transfer = sp.Transfer(src, dst)
    transfer.run()
    assert "Converted: expert2 -> stack" in transfer.report()
    if dst:
        assert torch.equal(dst["stack"], ramp(2, 3) + torch.arange(4).view(4, 1, 1))


def unlike_submeshes(rank):
    mesh = sp.Mesh((2,)) if rank < 2 else sp.Mesh((6,), ranks=range(2, 8))
    shard = ramp(12, 2).chunk(len(mesh.ranks))[mesh.ranks.index(rank)]
    src, dst = {"w": (shard, sp.Layout((12, 2), mesh, "S(0)"))}, {"w": torch.zeros(14)}
    sp.Transfer(sp.converted(src, lambda t: {"w": t["w"].flatten()[5:19]}), dst).run()
    assert torch.equal(dst["w"], ramp(24)[5:19])


def ranks_that_convert_otherwise(rank):
    mine, theirs = spread({"w": ramp(8, 8)}, device_mesh((8,)), Shard(0)), {"w": ramp(8, 8)}
    rolled = sp.converted(mine, lambda t: {"w": t["w"].roll(rank, 1)})
    for ends in ((rolled, theirs), (theirs, rolled)):
        with pytest.raises(sp.ShardplanError, match="otherwise on rank 1 than on rank 0"):
            sp.Transfer(*ends)
    with pytest.raises(sp.ShardplanError, match="Other ranks convert 'w'"):
        sp.Transfer(rolled if rank == 1 else mine, theirs)


def quantized_by_the_converted_name(rank):
    mesh, mine = device_mesh((8,)), {"wq": ramp(8192, 8).sin()}
    src = sp.converted(spread(mine, mesh, Shard(0)), for_rope)
    values, scales = in_blocks(for_rope(mine)["q"], (48, 4), torch.float8_e4m3fn)
    dst = {"q": torch.empty_like(values), "q_scale_inv": torch.empty_like(scales)}
    sp.Transfer(src, dst, quantize={"q": sp.BlockScaled(block=(48, 4))}).run()
    assert torch.equal(dst["q_scale_inv"], scales) and torch.equal(dst["q"].float(), values.float())


@pytest.mark.parametrize(
    "scenario",
    [
        rows_stay_strided,
        a_mesh_layout_stays_one,
        experts_of_all_ranks_are_stacked,
        unlike_submeshes,
        ranks_that_convert_otherwise,
        quantized_by_the_converted_name,
    ],
)
def test_on_every_rank(workers, scenario):
    workers.run(scenario)


def on_a_device(place):
    def convert(t):
        return {"w": nn.functional.pad(t["w"].t(), (0, 1)).to(torch.bfloat16)}

    mine, device = {"w": ramp(4, 6)}, place.kind
    src = {
        "w": (mine["w"].chunk(4)[place.rank].to(device), sp.Layout((4, 6), sp.Mesh([4]), "S(0)"))
    }
    dst = {"w": torch.ones(6, 5, device=device)}
    sp.Transfer(sp.converted(src, convert), dst, place.group).run()
    assert torch.equal(dst["w"].cpu(), convert(mine)["w"].float())


def test_padding_and_casts_on_a_device(any_device_ranks):
    any_device_ranks.run(on_a_device)


@every_way
def test_a_shuffle_of_more_rows_than_4096(way):
    order = torch.randperm(5000, generator=torch.Generator().manual_seed(0))
    theirs, mine = {"w": ramp(5000, 2)}, {"w": torch.zeros(5000, 2)}
    once(way, theirs, sp.converted(mine, lambda t: {"w": t["w"][order]}))
    assert torch.equal(mine["w"][order], theirs["w"])


@repeatedly
def test_every_run_sees_new_values_and_new_storage(way):
    def convert(t):
        return {"fused": torch.cat([t["weight"], t["bias"][:, None]], 1)}

    trainer, engine = nn.Linear(3, 2), nn.Linear(3, 2)
    with way(sp.converted(trainer, convert), sp.converted(engine, convert)) as run:
        for _ in range(2):
            for parameter in (*trainer.parameters(), *engine.parameters()):
                parameter.data = torch.rand_like(parameter)
            report = run()
            same(engine.state_dict(), trainer.state_dict())
    assert "Converted: weight <- fused" in report


@repeatedly
def test_a_cast_rounds_and_may_go_to_fp8(way):
    def convert(t):
        return {"rounded": t["w"].bfloat16(), "fp8": t["w"].to(torch.float8_e4m3fn)}

    mine = {"w": ramp(5) / 7}
    dst = {"rounded": torch.zeros(5), "fp8": torch.zeros(5, dtype=torch.float8_e4m3fn)}
    once(way, sp.converted(mine, convert), dst)
    same({n: t.float() for n, t in dst.items()}, {n: t.float() for n, t in convert(mine).items()})


def test_dtype_matches_the_converted_names():
    src = sp.converted(
        {"flat": ramp(8) / 7}, lambda t: {"router": t["flat"][:4], "w": t["flat"][4:]}
    )
    dst = {"router": torch.zeros(4), "w": torch.zeros(4)}
    once(by_pull, src, dst, dtype={"router": None, "*": torch.bfloat16})
    same(dst, {"router": ramp(4) / 7, "w": (ramp(8) / 7)[4:].bfloat16().float()})


@every_way
def test_a_weight_under_two_names_is_tied(way):
    def convert(t):
        return {"embed": t["w"].t(), "head": t["w"].t()}

    mine = {"w": torch.zeros(2, 3)}
    once(way, {"embed": ramp(3, 2)}, sp.converted(mine, convert))
    assert torch.equal(mine["w"], ramp(3, 2).t())
    with pytest.raises(sp.ShardplanError, match="tied in dst, but not in the source"):
        once(way, {"embed": ramp(3, 2), "head": -ramp(3, 2)}, sp.converted(mine, convert))


@every_way
def test_conversions_nest_and_compose(way):
    layer = nn.Linear(2, 3, bias=False, device="meta")
    inner = sp.converted(layer, lambda t: {"w": t["weight"].t()})
    dst = {"model": inner, "other": torch.zeros(2)}
    outer = sp.converted(dst, lambda t: {"all": torch.cat([t["model.w"].flatten(), t["other"]])})
    once(way, {"all": ramp(8)}, outer)
    assert torch.equal(layer.weight, ramp(2, 3).t()) and dst["other"].tolist() == [7, 8]


@every_way
def test_shards_that_are_not_contiguous_may_be_tied_but_not_overlap(way):
    def convert(t):
        return {name: tensor.flatten() for name, tensor in t.items()}

    weight = torch.zeros(4, 3).t()
    once(way, {"a": ramp(12)}, sp.converted({"a": weight, "b": weight}, convert))
    assert torch.equal(weight, ramp(3, 4))
    overlapping = sp.converted({"a": weight[:2], "b": weight[1:]}, convert)
    with pytest.raises(sp.ShardplanError, match="same memory"):
        once(way, {"a": ramp(8), "b": ramp(8)}, overlapping)


def test_a_scale_cannot_be_dropped(tmp_path):
    stored = {"l.w": ramp(2, 2).to(torch.float8_e4m3fn), "l.w_scale": torch.ones(1)}
    save_file(stored, tmp_path / "model.safetensors")
    for call, end in ((sp.load, tmp_path), (sp.Transfer, stored)):
        with pytest.raises(sp.ShardplanError, match=r"drops 'l\.w_scale'"):
            call(sp.converted(end, lambda t: {"w": t["l.w"]}), {"w": torch.zeros(2, 2)})


def test_numpy_arrays():
    mine, dst = {"w": np.asfortranarray(ramp(4, 3).numpy())}, {"w": np.ones(13, np.float64)}

    def convert(t):
        return {"w": nn.functional.pad(t["w"].flatten(), (1, 0)).half()}

    sp.Transfer(sp.converted(mine, convert), dst).run()
    assert dst["w"].tolist() == list(range(13))
    dst["w"] *= 2
    sp.Transfer(dst, sp.converted(mine, convert)).run()
    assert np.array_equal(mine["w"], 2 * ramp(4, 3))


CAPTURED = torch.ones(4)


def adds_one(t):
    return {"w": t["norm"] + 1}


def hides_the_refusal(t):
    try:
        return {"w": t["norm"].mul_(2)}
    except Exception:
        return {"w": t["norm"]}


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (adds_one, r"applies add to 'norm', at .*test_conversions.py:\d+ \(return \{"),
        (hides_the_refusal, "applies mul_ to 'norm'"),
        (lambda t: {"w": t["norm"][t["norm"].long()]}, "applies index to 'norm'"),
        (lambda t: {"w": t["norm"].tolist()}, "applies tolist to 'norm'"),
        (lambda t: {"w": t["norm"].view(torch.int32)}, "a view as another dtype"),
        (lambda t: {"w": torch.cat([t["norm"][:2], torch.empty(2)])}, "neither copies nor padding"),
        (lambda t: {"w": torch.arange(4.0)}, "from a tensor that the function was not given"),
        (lambda t: {"w": CAPTURED}, "from a tensor that the function was not given"),
        (lambda t: {"w": CAPTURED.clone()}, "applies clone to a tensor that it was not given"),
        (lambda t: {"w": t["norm"].clone().fill_(CAPTURED[0])}, "applies fill_ to 'norm'"),
        (lambda t: {"w": t["nrom"]}, r"raises KeyError: 'nrom', at .*named 'norm'"),
        (lambda t: {"w": t["norm"][[4]]}, "out of bounds"),
        (lambda t: t["norm"], "return {name: tensor}"),
        (lambda t: {"w": [t["norm"]]}, "return {name: tensor}"),
    ],
)
def test_what_is_no_rearrangement_is_refused(convert, message):
    mine, theirs = {"norm": ramp(4)}, {"w": torch.zeros(4)}
    for ends in ((sp.converted(mine, convert), theirs), (theirs, sp.converted(mine, convert))):
        with pytest.raises(sp.ShardplanError, match=message):
            sp.Transfer(*ends)
    assert torch.equal(mine["norm"], ramp(4))


@pytest.mark.parametrize(
    "convert",
    [
        lambda t: {"a": t["w"].repeat(2)},
        lambda t: {"a": t["w"][:3], "b": t["w"][2:]},
        lambda t: {"a": t["w"].unfold(0, 2, 1)},
    ],
)
def test_a_map_that_cannot_be_turned_round_is_no_destination(convert):
    with pytest.raises(sp.ShardplanError, match=r"repeats elements of 'w'.*turned round"):
        sp.Transfer(convert({"w": ramp(4)}), sp.converted({"w": torch.zeros(4)}, convert))


@every_way
def test_what_a_destination_leaves_out_must_be_kept(way):
    mine, src = like({"embed": ramp(4), "head": ramp(2), "new": ramp(2)}), {"wte": ramp(3)}
    dst = sp.converted(mine, lambda t: {"wte": t["embed"][:3], "lm": t["head"].flip(0)})
    for keep, message in (
        (["embed", "new"], "'lm' is in dst but not in the source"),
        (["head", "new"], "leaves out 1 of the 4 elements of 'embed'"),
        (["head", "embed"], "leaves out 2 of the 2 elements of 'new'"),
    ):
        with pytest.raises(sp.ShardplanError, match=message):
            once(way, src, dst, keep=keep)
    once(way, src, dst, keep=["embed", "head", "new"])
    assert mine["embed"].tolist() == [1, 2, 3, OLD] and mine["head"].tolist() == [OLD] * 2


@every_way
def test_what_is_kept_of_a_meta_tensor_is_zeros(way):
    table = nn.Embedding(3000, 2, device="meta")
    dst = sp.converted(table, lambda t: {"wte": t["weight"][:2]})
    once(way, {"wte": ramp(2, 2)}, dst, keep=["weight"])
    assert torch.equal(table.weight, torch.cat([ramp(2, 2), torch.zeros(2998, 2)]))


def test_the_report_says_what_became_of_each_name():
    mine = {"qk": ramp(4), "same": ramp(2), "dropped": ramp(1)}
    src = sp.converted(mine, lambda t: {"q": t["qk"][:2], "k": t["qk"][2:], "same": t["same"]})
    lines = ["Converted: qk -> q, k", "Converted: dropped -> nothing"]
    report = sp.Transfer(src, like(src.convert(mine))).report()
    with sp.Publisher(src, "127.0.0.1:0") as publisher:
        assert report.splitlines()[1:] == publisher.report().splitlines()[1:] == lines


def test_a_path_is_only_for_load_and_a_loader_is_not_converted(tmp_path):
    with pytest.raises(sp.ShardplanError, match=r"read it with load"):
        sp.Transfer(sp.converted(tmp_path, dict), {"w": torch.zeros(1)})
    with pytest.raises(sp.ShardplanError, match=r"convert the source"):
        sp.Transfer({"w": torch.zeros(1)}, sp.converted(lambda pairs: None, dict))
    with pytest.raises(sp.ShardplanError, match=r"pass a function"):
        sp.converted({}, {"a": "b"})


def a_group_of_one_rank_of_a_mesh(rank):
    """Each rank loads by itself, though other ranks have the other experts."""
    groups = [subgroup(one) for one in range(dist.get_world_size())]
    mine = spread({"stack": torch.zeros(8, 2)}, device_mesh((8,)), Shard(0))
    theirs = {str(n): ramp(2) + n for n in range(8)}
    dst = sp.converted(mine, lambda t: {str(n): one for n, one in enumerate(t["stack"])})
    once(by_load, theirs, dst, groups[rank])
    assert torch.equal(mine["stack"].to_local()[0], theirs[str(rank)])


def test_ranks_outside_the_group_count_as_wanting_their_parts(workers):
    workers.run(a_group_of_one_rank_of_a_mesh)
