"""Tiny transformers models, and the check that one loads as `from_pretrained` loads it."""

import inspect
import tempfile
from contextlib import suppress

import torch
import torch.distributed as dist
import transformers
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
DEPTHS = ["num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers"]
MOST_ELEMENTS = 10**8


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
            elif name in DEPTHS and layers:
                options[name] = min(value, layers)
            elif name.endswith("_token_id") and value >= sizes["vocab_size"]:
                options[name] = 0
    return kind(**options)


def tiny(model_type):
    """A causal LM of a type with random weights, or None if none can be built small."""
    kind = CONFIG_MAPPING[model_type]
    few = {name: size for name, size in SMALL.items() if size not in (4, 8, 32)}
    for layers, sizes in ((2, SMALL), (4, SMALL), (None, SMALL), (2, few), (1, few)):
        with suppress(Exception):
            config, build = small_config(kind, layers, sizes), MODEL_FOR_CAUSAL_LM_MAPPING[kind]
            if config.sub_configs.get("text_config") is build.config_class:
                config = config.get_text_config()
            if on_meta(build, config).num_parameters() < MOST_ELEMENTS:
                return randomized(build(config))
    return None


@torch.no_grad()
def randomized(model):
    generator = torch.Generator().manual_seed(0)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.copy_(torch.rand(tensor.shape, generator=generator))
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


def check_equal(model, expected):
    """Compare all parameters and buffers, persistent or not, with those of an unsharded model."""
    found, wanted = (
        {
            **dict(one.named_parameters(remove_duplicate=False)),
            **dict(one.named_buffers(remove_duplicate=False)),
        }
        for one in (model, expected)
    )
    assert found.keys() == wanted.keys()
    for name, tensor in found.items():
        whole = wanted[name]
        if isinstance(tensor, DTensor):
            parts, rank = tensor.device_mesh.size(), tensor.device_mesh.get_local_rank()
            rows = -(-len(whole) // parts)
            tensor, whole = tensor.to_local(), whole[rank * rows : (rank + 1) * rows]
        assert tensor.dtype == whole.dtype and torch.equal(tensor, whole), name


def check_loads_its_own_checkpoint(saved, mesh):
    """Load a model's `save_pretrained` into a sharded meta model, and return that."""
    with tempfile.TemporaryDirectory() as folder:
        # save_pretrained writes only on the first rank.
        dist.broadcast_object_list(shared := [folder], 0, mesh.get_group())
        saved.save_pretrained(shared[0])
        dist.barrier(mesh.get_group())
        expected = type(saved).from_pretrained(shared[0])
        model = sharded(on_meta(type(saved), saved.config), mesh)
        sp.load(shared[0], model, mesh.get_group())
    check_equal(model, expected)
    return model
