"""The private names of torch's dispatcher and compiler that shardplan uses."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map_only"]

COPYING_OPERATORS = (torch.ops.aten._to_copy.default, torch.ops.aten.clone.default)
VIEWS_THAT_CHANGE_VALUES = (torch.ops.aten._conj.default, torch.ops.aten._neg_view.default)


def has_result(operator: Any) -> bool:
    return bool(operator._schema.returns)


def tensors_written(operator: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """Return the arguments that a call of an operator writes to, by its schema."""
    written = []
    for place, argument in enumerate(operator._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            written += tree_leaves(args[place] if place < len(args) else kwargs.get(argument.name))
    return [tensor for tensor in written if isinstance(tensor, Tensor)]
