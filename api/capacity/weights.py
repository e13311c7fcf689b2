"""Builds a model on the meta device, and reads from transformers' plans how each weight splits."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..ir.dtypes import dtype_of
from ..ir.errors import ShardplanError, brief, warn
from ..ir.files import PathLike, parse_json, reading
from ..ir.layout.layout import Shape
from ..pytorch.private.transformers import kept_in_float32
from ..transfer.quantizing import BlockScaled
from ..views import require

_HUB_NAME = re.compile(r"[\w.-]+(/[\w.-]+)?")
_MAIN_SIZE = re.compile(
    "num_(hidden_layers|attention_heads|(local_)?experts)|n_routed_experts|"
    "(vocab|hidden|moe_intermediate)_size"
)
# The keys of a quantisation config that list modules which stay wide.
_LEFT_OUT = "modules_to_not_convert", "ignored_layers"
_NUMBERED = re.compile(r"\.[0-9]+(?=\.|$)")


class Split(NamedTuple):
    """How tensor parallelism splits a weight along the dim `dim`."""

    dim: int
    fused: int = 1
    """The number of matrices side by side, such as gate and up. Each is split by itself."""
    heads: int | None = None
    """The number of attention heads along the dim. A head is never cut."""


class Weight(NamedTuple):
    """A parameter or persistent buffer of a model."""

    shape: Shape
    dtype: str
    split: Split | None
    layer: int
    """Its layer. What comes before the layers counts to the first, and the rest to the last."""
    is_expert: bool
    """Whether it stacks routed experts along dim 0."""
    is_quantized: bool
    """Whether block fp8 applies to it."""
    is_tied: bool
    """Whether it is an earlier weight under another name."""


@dataclass(frozen=True)
class Model:
    """A model's weights, and the sizes that limit its parallelism."""

    name: str
    weights: dict[str, Weight]
    parameters: int
    dtype: str
    layers: int | None
    """The number of layers, or None if the model has no plan for pipeline parallelism."""
    heads: int | None
    vocabulary: int | None
    block: tuple[int, ...] | None
    """The block size, if the config says that the model is served in block fp8."""


def is_config(data: object) -> bool:
    """Tell whether parsed JSON is a transformers config."""
    return isinstance(data, dict) and bool(data.keys() & {"model_type", "architectures"})


def read_model(source: PathLike) -> Model:
    """Describe the model of a config file, a folder or a name on the hub. No weights are read."""
    path = _config_path(os.fspath(source))
    with reading(path) as content:
        data = parse_json(content, "config", "name a model's config.json, folder or hub name")
        if not isinstance(data, dict) or not isinstance(data.get("model_type"), str):
            raise ShardplanError(
                'It has no "model_type", so it is not the config of a transformers model. '
                "A job file or a saved plan takes no --train or --serve."
            )
        quantization = data.pop("quantization_config", None)
        model, block = _on_meta(data), _block_of(quantization)
        _check_sizes(data, model.config)
        left_out = [name for key in _LEFT_OUT for name in (block and quantization.get(key)) or ()]
        return _described(model, block, left_out)


def _check_sizes(data: Mapping[str, Any], config: Any) -> None:
    """Warn of main sizes that a config does not state, as a misspelt key gives another model."""
    sizes, aliases = config.to_dict(), config.attribute_map.items()
    stated = {*data, *(pair[1 - end] for pair in aliases for end in (0, 1) if pair[end] in data)}
    sizes = {
        key: size for key, size in sizes.items() if _MAIN_SIZE.fullmatch(key) and size is not None
    }
    for key, size in sizes.items():
        if isinstance(size, int) and size < 0:
            raise ShardplanError(f"{key} is {size}, but cannot be negative; correct the config.")
    if defaults := [f"{key}={size}" for key, size in sizes.items() if key not in stated]:
        warn(f"The config lacks some sizes, so these are transformers' own: {', '.join(defaults)}.")


def _config_path(source: str) -> str:
    if os.path.isdir(source):
        return os.path.join(source, "config.json")
    if os.path.exists(source) or source.endswith(".json") or not _HUB_NAME.fullmatch(source):
        return source
    hub = require("huggingface_hub", "transformers", "A name on the hub")
    try:
        return str(hub.hf_hub_download(source, "config.json"))
    except Exception as error:  # the hub's client has many kinds, and passes on its HTTP library's
        raise ShardplanError(
            f"{brief(source)} is not a file or folder, and the hub gave no config.json for it "
            f"({_first_line(error)}); check the name, and for a gated model run 'hf auth login'."
        ) from None


def _first_line(error: Exception) -> str:
    return " ".join(str(error).split())[:200] or type(error).__name__


def _block_of(quantization: Any) -> tuple[int, ...] | None:
    if not quantization:
        return None
    settings = quantization if isinstance(quantization, dict) else {}
    if settings.get("quant_method") == "fp8" and settings.get("weight_block_size"):
        return BlockScaled(block=settings["weight_block_size"]).block
    warn(
        f"The config's quantisation {brief(settings.get('quant_method'))} is not block fp8, so "
        "the weights are priced without it."
    )
    return None


def _on_meta(data: dict[str, Any]) -> Any:
    """Build the model with transformers' own classes. Code that a config names is never run."""
    transformers = require("transformers", "transformers", "Reading a model's config")
    import torch

    if data["model_type"] not in transformers.CONFIG_MAPPING:
        raise ShardplanError(
            f"transformers {transformers.__version__} has no model {brief(data['model_type'])}; "
            "upgrade it, or give 'shardplan job' the checkpoint and rules for its placements."
        )
    try:
        config = transformers.CONFIG_MAPPING[data["model_type"]].from_dict(data)
        auto = transformers.AutoModelForCausalLM
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            auto = transformers.AutoModelForImageTextToText
        elif type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            auto = transformers.AutoModel
        with torch.device("meta"):
            return auto.from_config(
                config, dtype=config.dtype or "bfloat16", trust_remote_code=False
            )
    except Exception as error:  # a model's constructor may raise anything for a bad size
        raise ShardplanError(
            f"transformers cannot build this model ({_first_line(error)}); correct the config."
        ) from None


def _described(model: Any, block: tuple[int, ...] | None, left_out: list[str]) -> Model:
    import torch

    modules, wide = dict(model.named_modules()), kept_in_float32(model)
    stacks = (name for name in model.pp_plan or () if name in modules)
    stack = next((name for name in stacks if isinstance(modules[name], torch.nn.ModuleList)), None)
    layers = len(modules[stack]) if stack else None
    weights, seen, layer = {}, set(), 0
    for name, tensor in model.state_dict(keep_vars=True).items():
        owner = name.rpartition(".")[0]
        module, shape = modules[owner], tuple(tensor.shape)
        if stack and name.startswith(f"{stack}."):
            layer = int(name.removeprefix(f"{stack}.").partition(".")[0])
        is_expert = _style(name, model.ep_plan) == "grouped_gemm" or (
            owner.endswith(".experts") and len(shape) > 1
        )
        split = _split(name, shape, _style(name, model.tp_plan), modules)
        if is_expert and not split:
            split = _split_of_experts(name, shape, module)
        is_wide = tensor.is_floating_point() and any(part in name for part in wide)
        is_linear = isinstance(module, torch.nn.Linear) and len(shape) == 2
        is_matrix = len(shape) == 3 if is_expert else is_linear
        is_matrix &= not any(f".{part}." in f".{name}." for part in left_out)
        weights[name] = Weight(
            shape,
            "float32" if is_wide else dtype_of(tensor.dtype).name,
            split,
            layer,
            is_expert,
            is_quantized=is_matrix and not is_wide and module is not model.get_output_embeddings(),
            is_tied=id(tensor) in seen,
        )
        seen.add(id(tensor))
    # A config whose layers differ in their heads raises for the attribute.
    sizes = model.config.get_text_config().to_dict()
    heads = sizes.get("num_attention_heads")
    return Model(
        type(model).__name__,
        weights,
        model.num_parameters(),
        dtype_of(model.dtype).name,
        layers,
        heads if isinstance(heads, int) else None,
        sizes.get("vocab_size"),
        block,
    )


def _style(name: str, plan: Mapping[str, str] | None) -> str:
    """Look a weight up in one of transformers' plans, which name it or its module."""
    pattern, plan = _NUMBERED.sub(".*", name), plan or {}
    return plan.get(pattern) or plan.get(pattern.rpartition(".")[0], "")


def _split(name: str, shape: Shape, style: str, modules: Mapping[str, Any]) -> Split | None:
    """Return the split that one of transformers' styles of tensor parallelism makes."""
    if style.startswith("embedding_"):
        return Split(int(style == "embedding_colwise"))
    fused = 2 if style.startswith("packed_") and len(shape) > 1 else 1
    if "rowwise" in style and len(shape) > 1:
        return Split(len(shape) - 1, fused)
    if "colwise" not in style or not shape:
        return None
    attention = modules[name.rpartition(".")[0].rpartition(".")[0]]
    head_dim, dim = getattr(attention, "head_dim", None), max(len(shape) - 2, 0)
    has_heads = style in ("colwise", "unit_colwise") and isinstance(head_dim, int)
    if has_heads and head_dim and shape[dim] % head_dim == 0:
        return Split(dim, heads=shape[dim] // head_dim)
    return Split(dim, fused)


def _split_of_experts(name: str, shape: Shape, experts: Any) -> Split | None:
    """Split stacked experts along their intermediate size, which transformers' plans leave out."""
    leaf, is_transposed = name.rpartition(".")[2], getattr(experts, "is_transposed", False)
    if leaf.startswith("down_proj"):
        return Split(1 if is_transposed else 2) if len(shape) == 3 else None
    if not leaf.startswith(("gate_", "up_")):
        return None
    is_fused = leaf.startswith("gate_up") and getattr(experts, "is_concatenated", True)
    return Split(2 if is_transposed and len(shape) == 3 else 1, 2 if is_fused else 1)
