"""Converts between a transformers model's names in memory and those of its checkpoint.

All rules come from transformers itself. They run on an outline of the model, since they go by the
names of classes and modules, which FSDP2 and other wrappers change.
"""

import re
from collections.abc import Iterable
from copy import deepcopy
from functools import cached_property
from typing import Any

from torch import Tensor, nn
from transformers import conversion_mapping, core_model_loading

from ...pytorch.private import transformers as private
from ..modules import outline_of


class Spellings:
    """The two spellings of one model's tensors."""

    def __init__(self, model: nn.Module) -> None:
        self._model: Any = outline_of(model)
        self._state = self._model.state_dict()
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._state.items()}
        """The shape of each tensor, by its name in memory."""

    def to_checkpoint(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Convert tensors as `save_pretrained` does."""
        return dict(core_model_loading.revert_weight_conversion(self._model, tensors))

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
            made = converter.convert(target, model=self._model, config=self._model.config)
            results |= {name: one[0] if type(one) is list else one for name, one in made.items()}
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

    def not_needed(self, unused: Iterable[str], offered: Iterable[str]) -> list[str]:
        """Pick the stored tensors that the model does without by design.

        Those are what transformers itself ignores, buffers that it computes, and the heads of other
        tasks. `offered` names all the stored tensors.
        """
        patterns = private.ignored_on_load(self._model)
        prefix = f"{self._model.base_model_prefix}."
        has_prefix = any(name.startswith(prefix) for name in offered)
        computed = {name.removeprefix(prefix) for name, _ in self._model.named_buffers()}

        def is_not_needed(stored: str) -> bool:
            name = self._renamed(stored)[0]
            if any(re.search(pattern, name) for pattern in patterns):
                return True
            if name.removeprefix(prefix) in computed and name not in self._state:
                return True
            if has_prefix and not stored.startswith(prefix):
                return not self._has_module(name.rpartition(".")[0])
            # A base model sets its pooler to None for a task that has no use for it.
            is_pooler = name.removeprefix(prefix).startswith("pooler.")
            return is_pooler and getattr(self._model.base_model, "pooler", None) is None

        return list(filter(is_not_needed, unused))

    def _has_module(self, name: str) -> bool:
        try:
            self._model.get_submodule(name)
        except AttributeError:
            return False
        return True
