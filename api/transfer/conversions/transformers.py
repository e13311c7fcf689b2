"""Converts between a transformers model's names in memory and those of its checkpoint.

All rules come from transformers itself. They run on an outline of the model, since they go by the
names of classes and modules, which FSDP2 and other wrappers change.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from copy import deepcopy
from functools import cached_property
from typing import Any

from torch import Tensor, nn
from transformers import conversion_mapping, core_model_loading, modeling_utils

from ...ir.errors import ShardplanError
from ...ir.layout.layout import Shape
from ...pytorch.private import transformers as private
from ..catalog import TensorInfo
from ..modules import outline_of


class Spellings:
    """The two spellings of one model's tensors."""

    def __init__(self, model: nn.Module) -> None:
        outline: Any = outline_of(model)
        self._model = outline
        self._state = self._model.state_dict()
        # The model may have lost these ties, by to_empty() or as a stage of a pipeline.
        self._tied = {
            t: s for t, s in self._model.all_tied_weights_keys.items() if t in self._state
        }
        self._state |= {s: self._state[t] for t, s in self._tied.items() if s not in self._state}
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._state.items()}
        """The shape of each tensor, by its name in memory."""

    def to_checkpoint(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Convert tensors as `save_pretrained` does."""
        return dict(core_model_loading.revert_weight_conversion(self._model, tensors))

    def not_saved(self) -> set[str]:
        """Name the tensors that `save_pretrained` leaves out, such as a tied head."""
        state = self._model.state_dict()
        kept = modeling_utils.remove_tied_weights_from_state_dict(dict(state), self._model)
        return set(state).difference(kept) | private.ignored_on_save(self._model)

    def from_checkpoint(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Convert tensors as `from_pretrained` does, and leave out those that the model lacks."""
        results: dict[str, Tensor] = {}
        collected = {}
        by_pattern = {pattern: one for one in self._rules[1] for pattern in one.source_patterns}
        for name in sorted(tensors, key=core_model_loading.dot_natural_key):
            target, pattern = self._renamed(name)
            if target not in self._state:
                continue
            if pattern is None:
                results.setdefault(target, tensors[name])
                continue
            if target not in collected:
                collected[target] = deepcopy(by_pattern[pattern])
            collected[target].add_tensor(target, name, pattern, tensors[name])
        for target, converter in collected.items():
            try:
                made = converter.convert(target, model=self._model, config=self._model.config)
            except (RuntimeError, ValueError, LookupError) as error:
                raise ShardplanError(
                    f"transformers cannot make {target!r} of the source's tensors ({error}); check "
                    "that none of its parts is missing."
                ) from None
            results |= {name: one[0] if type(one) is list else one for name, one in made.items()}
        results = {t: results[s] for t, s in self._tied.items() if s in results} | results
        return {name: tensor for name, tensor in results.items() if name in self._state}

    @cached_property
    def _rules(self) -> tuple[list[Any], list[Any]]:
        """The model's renamings, and its converters."""
        rules = conversion_mapping.get_model_conversion_mapping(self._model)
        kinds = core_model_loading.WeightRenaming, core_model_loading.WeightConverter
        renamings, converters = ([one for one in rules if isinstance(one, kind)] for kind in kinds)
        return renamings, converters

    def _renamed(self, name: str) -> tuple[str, str | None]:
        """Return the name in memory that a stored tensor goes into, and its converter's pattern."""
        rename, prefix = core_model_loading.rename_source_key, self._model.base_model_prefix
        found: tuple[str, str | None] = rename(name, *self._rules, prefix, self._state)
        if found[0] not in self._state and name in self._state:
            found = rename(name, [], [], prefix, self._state)
        return found

    def not_needed(self, unused: Iterable[str], offered: Mapping[str, TensorInfo]) -> list[str]:
        """Pick the stored tensors that the model does without by design.

        Those are what transformers itself ignores, buffers that it computes, and the heads of other
        tasks. `offered` has all the stored tensors.
        """
        patterns = private.ignored_on_load(self._model)
        prefix = f"{self._model.base_model_prefix}."
        has_prefix = any(name.startswith(prefix) for name in offered)
        computed = {name.removeprefix(prefix) for name, _ in self._model.named_buffers()}
        # A tensor of such a shape may be the model's own head, under another name.
        tied_shapes = {self.shapes[name] for name in self._tied if name not in offered}

        def is_not_needed(stored: str) -> bool:
            name = self._renamed(stored)[0]
            if any(re.search(pattern, name) for pattern in patterns):
                return True
            if name.removeprefix(prefix) in computed and name not in self._state:
                return True
            if has_prefix and not stored.startswith(prefix):
                return self._is_another_head(name) and offered[stored].shape not in tied_shapes
            # A base model sets its pooler to None for a task that has no use for it.
            is_pooler = name.removeprefix(prefix).startswith("pooler.")
            return is_pooler and getattr(self._model.base_model, "pooler", None) is None

        return list(filter(is_not_needed, unused))

    def _is_another_head(self, name: str) -> bool:
        """Tell whether a name is that of a module which the model lacks, and no part of its own."""
        module, words = self._model, name.split(".")[:-1]
        if not words or hasattr(self._model.base_model, words[0]):
            return False
        for word in words:
            if not isinstance(child := getattr(module, word, None), nn.Module):
                return not any(True for _ in module.parameters(recurse=False))
            module = child
        return False


def configuration_files(
    module: nn.Module, tensors: Mapping[str, tuple[Shape, str]], blocks: Mapping[str, Shape]
) -> dict[str, str]:
    """Return the text of the files with which `from_pretrained` opens these tensors of a model."""
    model: Any = outline_of(module)
    config, sizes = deepcopy(model.config), Counter[str]()
    for shape, dtype in tensors.values():
        sizes[dtype] += math.prod(shape) * (dtype in ("bfloat16", "float16", "float32", "float64"))
    config.architectures, config.dtype = [type(model).__name__], max(sizes, key=sizes.__getitem__)
    if blocks:
        config.quantization_config = _quantization(tensors, blocks)
    fields = json.loads(config.to_json_string())
    if "model_type" in fields:  # that is its class's, and the tensors' names follow the model's own
        fields["model_type"] = config.model_type
    files = {"config.json": json.dumps(fields, indent=2, sort_keys=True) + "\n"}
    if model.can_generate():
        files["generation_config.json"] = model.generation_config.to_json_string()
    return files


def _quantization(
    tensors: Mapping[str, tuple[Shape, str]], blocks: Mapping[str, Shape]
) -> dict[str, Any]:
    (block, dtype), *others = {(blocks[name], tensors[name][1]) for name in blocks}
    if others or len(block) != 2 or dtype != "float8_e4m3fn":
        raise ShardplanError(
            "transformers reads only float8_e4m3fn in one block of two sizes; quantise so, or save "
            "model.state_dict, which writes no config.json."
        )
    plain = (n for n, (shape, _) in tensors.items() if len(shape) > 1 and n not in blocks)
    modules = [name.removesuffix(".weight") for name in plain if name.endswith(".weight")]
    if "lm_head.weight" not in tensors:  # it is tied to the embedding
        modules.append("lm_head")
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": list(block),
        "modules_to_not_convert": modules,
    }
