"""Each private name of torch that the executor uses still exists, and does what it is used for."""

import runpy
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

from shardplan.executor import torch_private

pytestmark = pytest.mark.oldest_torch
CPU = torch.device("cpu")


@pytest.fixture
def store():
    store = dist.HashStore()
    dist.init_process_group("gloo", store=store, rank=0, world_size=1, timeout=timedelta(seconds=7))
    yield store
    dist.destroy_process_group()


def copies_in_inference_mode(names):
    targets = [torch.zeros(2), torch.zeros(1)]
    with names["inference_mode"](True):
        assert torch.is_inference_mode_enabled()
        names["foreach_copy"](targets, [torch.ones(2), torch.full((1,), 3.0)])
    assert torch.cat(targets).tolist() == [1, 1, 3]


def test_the_fast_functions_exist():
    assert torch_private.foreach_copy is torch._foreach_copy_
    assert torch_private.inference_mode is torch._C._InferenceMode
    copies_in_inference_mode(vars(torch_private))
    assert torch_private.increment_versions is torch._C._increment_version
    tensor = torch.arange(4.0)
    torch_private.increment_versions([tensor])
    storage = torch_private.storage_at(tensor.data_ptr(), CPU, tensor.nbytes)
    torch.empty(0).set_(storage)[1] = 7
    assert (tensor._version, tensor.tolist()) == (1, [0, 7, 2, 3])


def test_runs_need_no_private_name(monkeypatch):
    monkeypatch.delattr(torch, "_foreach_copy_")
    monkeypatch.delattr(dist.distributed_c10d, "_get_default_store")
    monkeypatch.delattr(dist.distributed_c10d, "_resolve_process_group")
    with monkeypatch.context() as briefly:  # torch's public functions need these
        briefly.delattr(torch._C, "_InferenceMode")
        briefly.delattr(torch._C, "_increment_version")
        briefly.delattr(torch._C, "_construct_storage_from_data_pointer")
        names = runpy.run_path(torch_private.__file__)
    copies_in_inference_mode(names)
    assert names["increment_versions"] is torch.autograd.graph.increment_version
    assert names["storage_at"] is None


def test_dispatch_modes_can_be_bypassed():
    with FlopCounterMode(display=False) as counter, torch_private.without_dispatch_modes():
        torch.ones(2, 2) @ torch.ones(2, 2)
    assert counter.get_total_flops() == 0


def test_the_functional_collectives_exist():
    names = "all_gather_into_tensor all_reduce all_to_all_single reduce_scatter_tensor wait_tensor"
    assert all(hasattr(torch_private.functional_collectives, name) for name in names.split())


def test_a_group_and_its_backend_can_be_read(store):
    world = dist.group.WORLD
    torch_private.default_store().set("key", "value")
    assert world.get_group_store().get("key") == b"value"
    assert torch_private.group_named(world.group_name) is world
    assert torch_private.backend_names(world)["cpu"] == "gloo"
    backend = torch_private.backend_of(world, CPU)
    assert torch_private.timeout_of(backend, timedelta(0)) == timedelta(seconds=7)
    assert torch_private.initialization_query(backend) is None


def test_a_group_outside_the_registry_has_its_backend_named():
    store, timeout = dist.HashStore(), timedelta(seconds=5)
    backend = dist.ProcessGroupGloo(store, 0, 1, timeout)
    assert torch_private.timeout_of(backend, timedelta(0)) == timeout
    group = dist.ProcessGroup(store, 0, 1)
    group._register_backend(CPU, dist.ProcessGroup.BackendType.GLOO, backend)
    assert torch_private.backend_names(group) == {"cpu": "gloo"}


@pytest.mark.skipif(not dist.is_nccl_available(), reason="this torch has no NCCL")
def test_nccl_tells_whether_it_has_connected():
    assert torch_private.initialization_query(dist.ProcessGroupNCCL)
