"""The private names of torch's dispatcher and compiler that shardplan uses.

Names that only compiling needs are imported where they are used, so that loading and transferring
weights keep working if a release of torch renames them.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map_only"]

TRACING_TENSORS = FakeTensor, FunctionalTensor
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
no_dispatch = torch._C._DisableTorchDispatch
"""Hides operations from dispatch modes, in a tenth of the time that leaving the modes takes."""
no_torch_function = torch._C.DisableTorchFunction

CAST = torch.ops.aten._to_copy.default
UNTRACKED_VIEW = torch.ops.aten._unsafe_view.default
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


dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
"""Counts the active dispatch modes."""


def has_dispatch_mode() -> bool:
    """Tell whether a dispatch mode is active, as one is while a compiler traces."""
    return bool(dispatch_modes())


def has_fake_mode() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def without_modes() -> AbstractContextManager[None]:
    """Hide operations from all dispatch modes, such as those that only read a mesh's ranks."""
    return _disable_current_modes() if has_dispatch_mode() else nullcontext()


def is_tracing_a_checkpoint() -> bool:
    """Tell whether a compiler is tracing a region of activation checkpointing."""
    from torch.fx.traceback import get_current_meta
    from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
    from torch.utils.checkpoint import _CachedTorchDispatchMode, _CachingTorchDispatchMode

    # torch 2.11 tags the region's nodes beforehand. Later releases trace it under these modes.
    modes = _CachingTorchDispatchMode, _CachedTorchDispatchMode
    under_mode = any(isinstance(mode, modes) for mode in _get_current_dispatch_mode_stack())
    return under_mode or "recompute" in get_current_meta()


def keep_with_compiled_code(value: object) -> None:
    """Keep a value alive for as long as the code that Dynamo is compiling just now."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    InstructionTranslator.current_tx().output.install_global("__shardplan", value)


def mark_as_ordered(operator: Any) -> None:
    """Forbid compilers to drop or reorder the calls of a custom operator."""
    from torch._library.effects import EffectType

    operator.register_effect(EffectType.ORDERED)


def wait_for(tensor: Tensor) -> None:
    """Wait for a tensor as for the result of a functional collective."""
    torch.ops._c10d_functional.wait_tensor(tensor)


def untracked_view(tensor: Tensor, shape: Sequence[Any]) -> Any:
    """Reshape a contiguous tensor without autograd treating the result as a view."""
    return torch.ops.aten._unsafe_view(tensor, shape)


def make_wrapper(cls: type[Tensor], like: Tensor) -> Any:
    """Create an instance of a tensor subclass with no storage, and the metadata of `like`."""
    return Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)
