"""The plug-in's direct reload, against a stand-in for vLLM. `make test-vllm` has the real one."""

import importlib
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest
import torch
from torch import nn

import shardplan as sp
from shardplan.transfer.publishing.readers import TcpReader


class KVCacheScaleParameter(nn.Parameter):
    pass


class Model(nn.Module):
    """Its kernels want the rows reversed, and its loader derives a total."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.arange(8.0).view(4, 2), requires_grad=False)
        self.k_scale = KVCacheScaleParameter(torch.tensor(1.0), requires_grad=False)
        self.total, self.is_reloading = self.weight.sum(), False

    def load_weights(self, pairs):
        for name, tensor in pairs:
            {"weight": self.weight}[name].data.copy_(tensor)
        self.total = self.weight.sum()


def start_reload(model):
    model.weight.data.zero_()
    model.is_reloading = True


def finish_reload(model, config, device):
    assert model.is_reloading
    model.weight.data.copy_(model.weight.flip(0))
    model.is_reloading = False


def recorded(layer):
    metas = {
        name: type(own)(own.to("meta"), requires_grad=False)
        for name, own in layer._parameters.items()
    }
    return SimpleNamespace(restore_metadata=(metas, {}))


@pytest.fixture
def reloading():
    vllm = MagicMock()
    vllm.distributed.get_tp_group().cpu_group = None
    vllm.distributed.weight_transfer.base.WeightTransferInitInfo = object
    reload = vllm.model_executor.model_loader.reload
    reload.start_reload, reload.finish_reload = start_reload, finish_reload
    reload.layerwise.get_layerwise_info, reload.meta.SKIP_TENSORS = recorded, set()
    inner = "vllm.model_executor.model_loader"
    modules = {
        "vllm": vllm,
        "vllm.distributed": vllm.distributed,
        "vllm.distributed.weight_transfer.base": vllm.distributed.weight_transfer.base,
        inner: vllm.model_executor.model_loader,
        f"{inner}.reload": reload,
        f"{inner}.reload.meta": reload.meta,
        f"{inner}.reload.sanitize": reload.sanitize,
    }
    sys.modules.update(modules)
    yield importlib.import_module("shardplan.vllm_plugin.reloading")
    for name in (*modules, "shardplan.vllm_plugin.reloading", "shardplan.vllm_plugin.layerwise"):
        del sys.modules[name]


def test_a_direct_reload_begins_only_once_its_version_is_sure(reloading):
    model, weight = Model(), torch.rand(4, 2)
    before, src = model.weight.clone(), {"weight": weight, "v_head.weight": torch.ones(3)}
    with sp.Publisher(src, "127.0.0.1:0") as publisher:
        arguments = model, None, torch.device("cpu"), reloading.Options(publisher.address)
        reloader = reloading.Reloader(*arguments)
        with pytest.raises(sp.ShardplanError, match="weights are unchanged"):
            reloader.pull(None, 0)
        assert model.weight.equal(before) and model.total == before.sum()

        publisher.publish()
        with (
            patch.object(TcpReader, "begin", side_effect=RuntimeError("cut off")),
            pytest.raises(sp.ShardplanError, match="spoiled"),
        ):
            reloader.pull(None, 0)
        reloader.close()
        reloader = reloading.Reloader(*arguments)
        with pytest.raises(sp.ShardplanError, match="spoiled"):
            reloader.pull(2, 0)

        reloader.pull(None, 0)
        reloader.close()
        assert model.weight.equal(weight.flip(0)) and model.total == weight.sum()
        assert not (model.is_reloading or reloader.is_spoiled)
