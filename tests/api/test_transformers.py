"""transformers models as ends. Expected values come from transformers' own saving and loading."""

import os
from copy import deepcopy
from importlib.util import find_spec

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel

import shardplan as sp

from entry_points import by_pull, by_transfer, once, repeatedly
from tiers import full
from workers import Job, device_mesh, pooled

pytestmark = pytest.mark.skipif(not find_spec("transformers"), reason="transformers is missing")

DOZEN = [
    *("llama", "gpt2", "gpt_neox", "mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss", "gemma3"),
    *("phi3", "jamba", "sarvam_moe", "inkling2_text"),
]


@pytest.fixture(scope="session")
def transformers_workers():
    yield from pooled(Job(2, patience=3))


@pytest.fixture(scope="module")
def models():
    import tiny_models

    return tiny_models


def goes_both_ways(rank, model_type):
    from tiny_models import check_goes_both_ways, tiny

    check_goes_both_ways(tiny(model_type), device_mesh((2,)))


@pytest.mark.parametrize("model_type", DOZEN)
def test_a_model_takes_and_offers_its_checkpoint(transformers_workers, model_type):
    transformers_workers.run(goes_both_ways, model_type, timeout=180)


def wrapped_trainers_reach_a_loader(rank):
    from transformers.core_model_loading import revert_weight_conversion

    from tiny_models import check_equal, on_meta, sharded, tiny

    plain = tiny("mixtral")
    expected = revert_weight_conversion(plain, plain.state_dict())
    checkpointed = deepcopy(plain)
    layers = checkpointed.model.layers
    layers[0] = checkpoint_wrapper(layers[0])
    for trainer in (
        torch.compile(sharded(checkpointed, device_mesh((2,)))),
        FullyShardedDataParallel(deepcopy(plain), device_id=torch.device("cpu")),
    ):
        engine = {name: torch.zeros(tensor.shape) for name, tensor in expected.items()}

        def load_weights(pairs, engine=engine):
            for name, tensor in pairs:
                engine[name].copy_(tensor)

        once(by_pull, trainer, load_weights)
        assert all(torch.equal(engine[name], tensor) for name, tensor in expected.items())
        other = sharded(on_meta(type(plain), plain.config), device_mesh((2,)))
        once(by_pull, trainer, other)
        check_equal(other, plain)


def a_lora_model_publishes_merged_weights(rank):
    from peft import LoraConfig, get_peft_model

    from tiny_models import check_equal, on_meta, sharded, tiny

    recipe = {}
    with open(
        os.path.join(os.path.dirname(__file__), "../../docs/reference/conversions.md")
    ) as file:
        blocks = [block.split("```")[0] for block in file.read().split("```python\n")]
    exec(next(block for block in blocks if "def merged(" in block), recipe)
    config = LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    torch.manual_seed(0)
    adapted = get_peft_model(tiny("llama"), config)
    expected = deepcopy(adapted).merge_and_unload()
    trainer, engine = sharded(adapted, device_mesh((2,))), on_meta(type(expected), expected.config)
    once(by_pull, lambda: recipe["merged"](trainer), engine)
    torch.testing.assert_close(engine.state_dict(), expected.state_dict())
    with pytest.raises(AssertionError, match="q_proj"):
        check_equal(engine, tiny("llama"))


@pytest.mark.parametrize(
    "scenario", [wrapped_trainers_reach_a_loader, a_lora_model_publishes_merged_weights]
)
def test_on_two_ranks(transformers_workers, scenario):
    transformers_workers.run(scenario, timeout=180)


def zeros(tensors):
    return {name: torch.zeros(tensor.shape) for name, tensor in tensors.items()}


@pytest.mark.xdist_group("transformers_workers")
class TestInOneProcess:
    def test_a_transfer_uses_the_spelling_that_matches(self, models, tmp_path):
        model = models.tiny("qwen3_moe")
        model.save_pretrained(tmp_path)
        for tensors in (model.state_dict(), load_file(tmp_path / "model.safetensors")):
            dst = sp.Transfer(model, zeros(tensors)).run()
            assert all(torch.equal(dst[name], tensor) for name, tensor in tensors.items())
            other = models.on_meta(type(model), model.config)
            once(by_transfer, {"policy": tensors}, {"policy": other})
            models.check_equal(other, model)

    def test_the_names_in_memory_are_published_by_the_state_dict_function(self, models):
        model = models.tiny("mixtral")
        with pytest.raises(sp.ShardplanError, match="in dst but not"):
            once(by_pull, model, zeros(model.state_dict()))
        once(by_pull, model.state_dict, dst := zeros(model.state_dict()))
        assert all(torch.equal(dst[name], one) for name, one in model.state_dict().items())

    @repeatedly
    @pytest.mark.parametrize("is_initialized", [False, True])
    def test_what_to_empty_has_left_and_lost(self, models, way, is_initialized):
        model = models.tiny("gemma")
        other = models.on_meta(type(model), model.config)
        if is_initialized:
            other.init_weights()
        rotary = other.to_empty(device="cpu").model.rotary_emb
        for part in (rotary, other.model.embed_tokens):
            for name, buffer in list(part.named_buffers()):
                setattr(part, name, torch.full_like(buffer, 3e-41 if is_initialized else 0.5))
        tensors = {n: t for n, t in model.state_dict().items() if n != "lm_head.weight"}
        assert "inv_freq <- transformers" in once(way, tensors, other)
        models.check_equal(other, model)
        rotary.inv_freq = 2 * rotary.inv_freq
        once(way, model, other)
        assert torch.equal(rotary.inv_freq, 2 * model.model.rotary_emb.inv_freq)

    def test_a_buffer_that_was_set_on_a_meta_model_stays(self, models):
        model = models.tiny("llama")
        other = models.on_meta(type(model), model.config)
        other.model.rotary_emb.inv_freq = torch.full((4,), 0.25)
        sp.Transfer(model, other).run()
        assert other.model.rotary_emb.inv_freq.tolist() == [0.25] * 4

    @pytest.mark.parametrize(
        ("name", "shape"),
        [("output.weight", (67, 32)), ("lm_head.lora.weight", (2,)), ("layers.7.up.weight", (2,))],
    )
    def test_not_every_stray_name_is_another_tasks_head(self, models, name, shape):
        model = models.tiny("gemma")
        src = {n: t.clone() for n, t in model.state_dict().items() if n != "lm_head.weight"}
        with pytest.raises(sp.ShardplanError, match="in the source but in no rank's dst"):
            sp.Transfer(src | {name: torch.ones(shape)}, model)

    def test_a_configuration_is_never_left_with_weights_that_it_misreads(self, models, tmp_path):
        model, rules = models.tiny("llama"), {"*_proj.weight": sp.BlockScaled(block=(8, 8))}
        model.config.save_pretrained(tmp_path)
        with pytest.raises(sp.ShardplanError, match="has another configuration"):
            sp.save(tmp_path, model, quantize=rules)
        sp.save(tmp_path, model)
        sp.save(tmp_path, model, quantize=rules, overwrite=True)
        assert (
            type(model.config).from_pretrained(tmp_path).quantization_config["quant_method"]
            == "fp8"
        )
        found = sp.load(tmp_path, models.on_meta(type(model), model.config))
        torch.testing.assert_close(found.state_dict(), model.state_dict(), rtol=0.07, atol=1e-3)

    def test_old_spellings_a_prefix_and_other_heads(self, models, tmp_path):
        from transformers import BertConfig, BertForMaskedLM, BertForPreTraining, BertModel

        config = models.small_config(BertConfig, 2)
        models.randomized(BertForPreTraining(config)).save_pretrained(tmp_path)
        path = tmp_path / "model.safetensors"
        old = {
            n.replace("Norm.weight", "Norm.gamma"): t.clone() for n, t in load_file(path).items()
        }
        save_file(old | {"bert.embeddings.position_ids": torch.arange(4)}, path)
        for kind in (BertForPreTraining, BertForMaskedLM, BertModel):
            found = sp.load(tmp_path, models.on_meta(kind, config))
            models.check_equal(found, kind.from_pretrained(tmp_path))

    @pytest.mark.parametrize(
        ("changes", "message", "keep"),
        [
            ({"num_hidden_layers": 1}, "layers.1.*in the source but in no rank's dst", None),
            ({"num_hidden_layers": 3}, "layers.2.*is in dst but not in the source", "*.layers.2.*"),
            ({"num_local_experts": 13}, r"has shape \(13, .*gives \(8, ", "*.mlp.*"),
            ({"tie_word_embeddings": True}, "tied in dst, but not in the source", None),
        ],
    )
    def test_the_checkpoint_of_another_model(self, models, tmp_path, changes, message, keep):
        model = models.tiny("mixtral")
        model.save_pretrained(tmp_path)
        other = type(model)(type(model.config)(**model.config.to_dict() | changes))
        with pytest.raises(sp.ShardplanError, match=message):
            sp.load(tmp_path, other)
        if keep:
            sp.load(tmp_path, other, keep=[keep])
            assert torch.equal(other.lm_head.weight, model.lm_head.weight)

    @pytest.mark.parametrize(
        ("name", "kind"),
        [
            full("openai-community/gpt2", "AutoModelForCausalLM"),
            full("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
            full("google-bert/bert-base-uncased", "AutoModelForMaskedLM"),
            full("google-bert/bert-base-uncased", "AutoModel"),
        ],
    )
    def test_the_hubs_own_files(self, models, name, kind):
        import transformers
        from huggingface_hub import hf_hub_download

        try:
            hf_hub_download(name, "config.json")
            folder = os.path.dirname(hf_hub_download(name, "model.safetensors"))
        except Exception as error:
            pytest.skip(f"the hub cannot be reached: {error}")
        auto = getattr(transformers, kind)
        model = models.on_meta(auto.from_config, transformers.AutoConfig.from_pretrained(folder))
        models.check_equal(sp.load(folder, model), auto.from_pretrained(folder))
