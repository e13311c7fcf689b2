"""The private names of modules, views and FSDP2 that shardplan uses. This loads no torch."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module


def base_of(view: object) -> "Tensor | None":
    """Return the tensor of which something is a view, or None if it is no view or no tensor."""
    return getattr(view, "_base", None)


def tensor_tables(module: "Module") -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the very dicts in which a module keeps its own parameters and its own buffers."""
    return module._parameters, module._buffers


def non_persistent_buffers(module: "Module") -> set[str]:
    """Name a module's own buffers that its state dict leaves out."""
    return module._non_persistent_buffers_set


def is_unsharded(module: Any) -> bool:
    """Tell whether a module has FSDP2 parameters of its own that are gathered just now."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return False
    state = module._get_fsdp_state()
    # Older releases of torch give a module at most one group.
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else None
    return any(group and not group.is_sharded for group in groups or [state._fsdp_param_group])
