"""The private names of transformers that shardplan uses. This loads neither it nor torch."""

import sys
from collections.abc import Callable
from typing import Any

_MODEL = "PreTrainedModel"


def is_model(module: object) -> bool:
    """Tell whether a module is a model of a transformers that has rules for its checkpoints."""
    if "transformers.core_model_loading" not in sys.modules:
        return False
    return isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), _MODEL, ()))


def ignored_on_load(model: Any) -> list[str]:
    """Return the regular expressions for stored tensors that `from_pretrained` does not report."""
    old_buffers = [r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$"]
    return [*(model._keys_to_ignore_on_load_unexpected or ()), *old_buffers]


def ignored_on_save(model: Any) -> set[str]:
    return set(model._keys_to_ignore_on_save or ())


def initialize(module: Any, own: Callable[[Any], None] | None = None) -> None:
    """Initialise each module by the rule of the innermost model around it, children first."""
    own = module._init_weights if is_model(module) else own
    for child in module.children():
        initialize(child, own)
    if own:
        own(module)


def is_initialized(module: object) -> bool:
    """Tell whether transformers has initialised a module, which building one on meta does not."""
    return getattr(module, "_is_hf_initialized", False)


def kept_in_float32(model: Any) -> list[str]:
    """Return parts of the names of the weights that `from_pretrained` never narrows."""
    return list(model._keep_in_fp32_modules_strict or ())
