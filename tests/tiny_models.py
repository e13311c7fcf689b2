"""Tiny transformers models, and the check that one loads as `from_pretrained` loads it."""

import inspect
import re
import tempfile
from contextlib import suppress

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig

import shardplan as sp

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

SIZES = {
    32: "hidden_size n_embd d_model dim embed_dim emb_dim embedding_size embedding_dim d_embed "
    "word_embed_proj_dim attention_hidden_size lru_width hidden_size_global",
    24: "intermediate_size ffn_dim n_inner d_ff d_inner ffn_hidden_size moe_intermediate_size dff "
    "decoder_ffn_dim encoder_ffn_dim shared_expert_intermediate_size shared_intermediate_size "
    "intermediate_size_mlp expert_ffn_hidden_size dense_intermediate_size",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads num_key_value_heads "
    "encoder_attention_heads attention_heads",
    8: "head_dim d_kv kv_channels q_lora_rank kv_lora_rank rotary_dim hidden_size_per_layer_input",
    12: "num_local_experts num_experts n_routed_experts moe_num_experts",
    2: "num_experts_per_tok moe_k moe_topk",
    1: "n_group topk_group first_k_dense_replace",
    67: "vocab_size vocab_size_per_layer_input",
    64: "max_position_embeddings n_positions max_seq_len",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
DEPTH = re.compile("num_hidden_layers|n_layers?|num_layers|(de|en)coder_layers")
MOST_ELEMENTS = 10**8
# What the defaults of some configurations leave unset, or tie to a size that is cut down.
MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 4}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
NEEDED = {
    "bamba": MAMBA,
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2}},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1},
    "granitemoehybrid": MAMBA,
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "inkling2_loop_text": {"unpadded_vocab_size": 60},
    "inkling2_text": {"unpadded_vocab_size": 60},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "ministral": {"head_dim": 8},
    "nemotron": {"num_key_value_heads": 2},
    "reformer": {"is_decoder": True, "axial_pos_embds_dim": [16, 16]},
}


def small_config(kind, layers, sizes=SMALL):
    """A configuration of a class with its sizes cut down. `layers=None` leaves its depth alone."""
    usual, options = kind(), {}
    accepted = {*inspect.signature(kind.__init__).parameters}
    for name, value in vars(usual).items():
        if isinstance(value, PreTrainedConfig):
            options[name] = small_config(type(value), layers, sizes)
        elif name in accepted and type(value) is int:
            if name in sizes and value > sizes[name]:
                options[name] = sizes[name]
            elif DEPTH.fullmatch(name) and layers:
                options[name] = min(value, layers)
            elif name.endswith("_token_id") and value >= sizes["vocab_size"]:
                options[name] = 0
    return kind(**options | NEEDED.get(kind.model_type, {}))


def tiny(model_type):
    """A causal LM of a type with random weights, or None if none can be built small."""
    kind = CONFIG_MAPPING[model_type]
    few = {name: size for name, size in SMALL.items() if size not in (4, 8, 32)}
    for layers, sizes in ((2, SMALL), (4, SMALL), (None, SMALL), (2, few), (1, few)):
        with suppress(Exception):
            config, build = small_config(kind, layers, sizes), MODEL_FOR_CAUSAL_LM_MAPPING[kind]
            inner = (getattr(config, name) for name in config.sub_configs)
            config = next((one for one in inner if type(one) is build.config_class), config)
            if on_meta(build, config).num_parameters() < MOST_ELEMENTS:
                return randomized(build(config))
    return None


@torch.no_grad()
def randomized(model):
    generator = torch.Generator().manual_seed(0)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            # from_pretrained writes a bias of -1 over whatever Zaya's checkpoint has there.
            tensor.copy_(tensor.where(tensor == -1, torch.rand(tensor.shape, generator=generator)))
    return model


def on_meta(build, config):
    with torch.device("meta"):
        return build(config)


def sharded(model, mesh):
    """Apply FSDP2 to each layer and to the whole, and leave scalars alone, which it refuses."""
    scalars = {parameter for parameter in model.parameters() if not parameter.ndim}
    lists = [part for part in model.modules() if isinstance(part, torch.nn.ModuleList)]
    for layer in lists[0] if lists else ():
        own = set(layer.parameters())
        uses = sum(one in own for _, one in model.named_parameters(remove_duplicate=False))
        if uses == len(own) and not isinstance(layer, torch.nn.ModuleList):
            fully_shard(layer, mesh=mesh, ignored_params=scalars)
    return fully_shard(model, mesh=mesh, ignored_params=scalars)


def tensors_of(model):
    parameters = model.named_parameters(remove_duplicate=False)
    return {**dict(parameters), **dict(model.named_buffers(remove_duplicate=False))}


def check_equal(model, expected):
    """Compare all parameters and buffers, persistent or not, with those of an unsharded model."""
    found, wanted = tensors_of(model), tensors_of(expected)
    assert found.keys() == wanted.keys()
    for name, tensor in found.items():
        whole = wanted[name]
        if isinstance(tensor, DTensor):
            parts, rank = tensor.device_mesh.size(), tensor.device_mesh.get_local_rank()
            rows = -(-len(whole) // parts)
            tensor, whole = tensor.to_local(), whole[rank * rows : (rank + 1) * rows]
        assert tensor.dtype == whole.dtype and torch.equal(tensor, whole), name


def check_goes_both_ways(saved, mesh):
    """Load a model's `save_pretrained` into a sharded meta model, and save and send it again."""
    group = mesh.get_group()
    with tempfile.TemporaryDirectory() as folder:
        # save_pretrained writes only on the first rank.
        dist.broadcast_object_list(shared := [folder], 0, group)
        saved.save_pretrained(shared[0])
        dist.barrier(group)
        expected = type(saved).from_pretrained(shared[0])
        stored = load_file(f"{shared[0]}/model.safetensors")
        model = sp.load(shared[0], sharded(on_meta(type(saved), expected.config), mesh), group)
        sp.save(f"{shared[0]}/ours", model, group)
        ours = load_file(f"{shared[0]}/ours/model.safetensors")
        reopened = type(saved).from_pretrained(f"{shared[0]}/ours")
        dist.barrier(group)
    assert ours.keys() == stored.keys(), f"saves other names: {ours.keys() ^ stored.keys()}"
    check_equal(reopened, expected)
    check_equal(model, expected)
    sent = {name: torch.empty_like(tensor) for name, tensor in stored.items()}
    sp.Transfer(model, sent, group, strict=False).run()
    for name, tensor in stored.items():
        assert torch.equal(sent[name], tensor), f"{name}, as a source"
        assert ours[name].dtype == tensor.dtype and torch.equal(ours[name], tensor), (
            f"{name}, saved"
        )
