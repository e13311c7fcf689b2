"""torch's private names: each still does its job, and loading weights needs only a few."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._debug_mode import DebugMode

from shardplan.pytorch.private import dispatch, dtensor, fsdp, modules

from workers import Job

aten = torch.ops.aten


class Listing(dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operators.append(operator)
        return operator(*args, **(kwargs or {}))


@pytest.mark.oldest_torch
def test_the_dispatchers_names():
    a, b = torch.ones(4), torch.zeros(4)
    assert not dispatch.has_dispatch_mode() and not dispatch.is_tracing_a_checkpoint()
    with Listing() as mode:
        assert dispatch.has_dispatch_mode() and not dispatch.is_tracing_a_checkpoint()
        with dispatch.without_modes():
            a.sin()
        with dispatch.no_torch_function(), dispatch.no_dispatch():
            a.cos()
        a.clone()
        a.double()
    assert set(mode.operators) == {dispatch.CAST, torch.ops.aten.clone.default}
    assert all(operator.is_view for operator in dispatch.VIEWS_THAT_CHANGE_VALUES)
    assert dispatch.has_result(aten.add.Tensor)
    assert not dispatch.has_result(aten._foreach_zero_.default)
    (written,) = dispatch.tensors_written(aten.copy_.default, (a, b), {})
    assert written is a
    assert dispatch.tree_leaves(dispatch.tree_map_only(int, str, [1, {"k": 2.0}])) == ["1", 2.0]
    reshaped = dispatch.untracked_view(a, (2, 2))
    assert reshaped.shape == (2, 2) and modules.base_of(reshaped) is None

    class Hollow(torch.Tensor):
        __torch_function__ = dispatch.NO_TORCH_FUNCTION
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    assert dispatch.make_wrapper(Hollow, a).shape == (4,)

    @torch.library.custom_op("shardplan_tests::ordered", mutates_args=())
    def ordered(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    ordered.register_fake(torch.empty_like)
    dispatch.mark_as_ordered(ordered)

    def traced(x):
        assert type(x) in dispatch.TRACING_TENSORS
        assert dtensor.size_hints(x.shape) == (4,)
        dispatch.wait_for(x)
        return ordered(x)

    graph = make_fx(traced, tracing_mode="symbolic")(a).graph
    assert graph.find_nodes(op="call_function", target=torch.ops.shardplan_tests.ordered.default)


@pytest.mark.oldest_torch
def test_the_names_of_modules():
    module = nn.Linear(2, 3, bias=False)
    module.register_buffer("cache", torch.ones(1), persistent=False)
    parameters, buffers = modules.tensor_tables(module)
    assert parameters["weight"] is module.weight and buffers["cache"] is module.cache
    assert modules.non_persistent_buffers(module) == {"cache"}
    assert modules.base_of(module.cache[:]) is module.cache
    assert modules.storage_of(module.cache[:]) is module.cache.untyped_storage()
    assert modules.holders_of(module.cache.untyped_storage()) == 1
    before = modules.version_of(module.cache)
    assert modules.version_of(module.cache.add_(1)) == before + 1


def use_the_names_of_meshes(rank):
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    before = dtensor.identity_of_groups(mesh)
    flat = mesh._flatten("all")
    assert dtensor.identity_of_groups(mesh) != before and dtensor.has_groups(mesh)
    assert dtensor.root_of(mesh["tp"]) is mesh and dtensor.flattened_meshes(mesh) == [flat]
    assert dtensor.all_slices(mesh["dp"]).tolist() == [[0], [1]]

    layer = fully_shard(nn.Linear(2, 2), mesh=mesh["tp"])
    assert fsdp.original_class(layer) is nn.Linear and not fsdp.unsharded_storages()
    assert modules.local_tensor(layer.weight).shape == (1, 2)
    layer.unshard()
    assert id(layer.weight.untyped_storage()) in fsdp.unsharded_storages()
    fsdp.reshard(layer)
    assert not fsdp.unsharded_storages() and isinstance(layer.weight, DTensor)

    sharding = ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
    metadata = sharding.build_metadata(torch.Size([4]), dtensor.TensorProperties(torch.float32))
    shards = [(torch.ones(2), metadata.shards_metadata[rank])]
    assert isinstance(sharding, dtensor.ShardingSpec)
    assert isinstance(
        dtensor.make_sharded_tensor(shards, metadata, sharding), dtensor.ShardedTensor
    )


def use_the_names_of_specs(rank):
    mesh, local = init_device_mesh("cpu", (2,)), torch.full((2, 3), float(rank))
    sharded = dtensor.spec_of(DTensor.from_local(local, mesh, [Shard(0)]))
    meta = dtensor.TensorMeta(torch.Size([4, 3]), (3, 1), torch.float32)
    assert dtensor.mesh_in(sharded) is mesh and dtensor.meta_in(sharded) == meta
    assert dtensor.nesting_in(sharded) == {0: 0}
    assert dtensor.make_spec(mesh, [Shard(0)], meta, [(0,), ()]) == sharded
    copy = dtensor.with_mesh(dtensor.without_mesh(sharded), mesh)
    assert copy == sharded and hash(copy) == hash(sharded) and dtensor.same_sharding(copy, sharded)
    assert dtensor.meta_in(dtensor.respecified(copy, dtype=torch.int8)).dtype == torch.int8
    assert torch.equal(dtensor.local_of(dtensor.make_dtensor(local, copy)), local)
    assert dtensor.StridedShard(0, split_factor=2).split_factor == 2

    whole, gather = dtensor.make_spec(mesh, [Replicate()], meta, None), (0, Shard(0), Replicate())
    assert dtensor.move_key(mesh, sharded, whole) != dtensor.move_key(mesh, whole, sharded)
    assert dtensor.route_between(sharded, whole) == ([gather], 1)
    with dtensor.offline_mesh((2,), 2) as offline:
        ends = [dtensor.make_spec(offline, [placement], meta, None) for placement in gather[1:]]
        assert dtensor.transforms(*ends, min_cost=True) == [gather]
    with DebugMode() as mode, dtensor.recorded_for_debugging(local, sharded, whole, "S->R", True):
        pass
    assert "redistribute" in mode.debug_string()

    original = dtensor.local_redistribute_function()
    assert original(local, sharded, whole)[:, 0].tolist() == [0, 0, 1, 1]
    dtensor.replace_redistribute_local(lambda *_, **__: torch.full((4, 3), 7.0))
    try:
        assert dtensor.make_dtensor(local, sharded).full_tensor()[0, 0] == 7
    finally:
        dtensor.replace_redistribute_local(original)
    dist.barrier()


@pytest.mark.oldest_torch
def test_the_names_of_distributed_tensors():
    with Job(2) as ranks:
        ranks.run(use_the_names_of_meshes)
        ranks.run(use_the_names_of_specs)


WITHOUT_OPTIONAL_NAMES = """
import sys
import torch
import torch._dynamo  # torch's own modules bind the names before they go
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed import device_mesh
from torch.distributed.tensor import _collective_utils, _redistribute
from torch.utils import _debug_mode, checkpoint

del _debug_mode.get_active_debug_mode, device_mesh._mesh_resources, _collective_utils.MeshTopoInfo
del checkpoint._CachedTorchDispatchMode, checkpoint._CachingTorchDispatchMode
del _redistribute.redistribute_local_tensor, _redistribute.use_min_cost_redistribution_plan
del _redistribute._gen_transform_infos_non_cached, _redistribute._optimize_transform_infos

import shardplan as sp

weight, path = torch.arange(6.0).view(3, 2), sys.argv[1]
save_file({"weight": weight}, path)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

class Engine(torch.nn.Linear):
    def load_weights(self, pairs):
        for name, value in pairs:
            getattr(self, name).data.copy_(value)

for through_loader in (False, True):
    loaded, sent = Engine(2, 3, bias=False), Engine(2, 3, bias=False)
    sp.load(path, loaded.load_weights if through_loader else loaded)
    sp.Transfer(loaded, sent.load_weights if through_loader else sent).run()
    assert torch.equal(loaded.weight, weight) and torch.equal(sent.weight, weight)
"""


def test_loading_needs_no_name_of_debugging_checkpointing_or_dtensors_planner(tmp_path):
    command = [sys.executable, "-c", WITHOUT_OPTIONAL_NAMES, str(tmp_path / "w.safetensors")]
    subprocess.run(command, check=True)
