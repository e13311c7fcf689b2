"""The private names of modules, views and FSDP2 that shardplan uses. This loads no torch."""

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module


def base_of(view: object) -> "Tensor | None":
    """Return the tensor of which something is a view, or None if it is not a view."""
    return getattr(view, "_base", None)


def tensor_tables(module: "Module") -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the very dicts in which a module keeps its own parameters and its own buffers."""
    return module._parameters, module._buffers


def non_persistent_buffers(module: "Module") -> set[str]:
    """Name a module's own buffers that its state dict leaves out."""
    return module._non_persistent_buffers_set


def local_tensor(tensor: Any) -> Any:
    """Return a DTensor's local tensor, and anything else as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def storage_of(tensor: Any) -> Any:
    """Return the storage of a tensor's local data, or None if it has none or is not a tensor."""
    try:
        return local_tensor(tensor).untyped_storage()
    except (AttributeError, RuntimeError):
        return None


def holders_of(storage: Any) -> int:
    """Count the tensors that use a storage."""
    count: int = sys.modules["torch"]._C._storage_Use_Count(storage._cdata)
    return count - 1  # the Python object is one


def version_of(tensor: Any) -> int | None:
    """Return how often a tensor has been changed in place, if torch counts that for it."""
    return (
        tensor._version if hasattr(tensor, "is_inference") and not tensor.is_inference() else None
    )


def _gathered_groups(module: Any) -> list[Any]:
    if not hasattr(type(module), "_get_fsdp_state"):
        return []
    state = module._get_fsdp_state()
    # Older releases of torch give a module at most one group.
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else None
    return [
        group for group in groups or [state._fsdp_param_group] if group and not group.is_sharded
    ]


def is_unsharded(module: Any) -> bool:
    """Tell whether a module has FSDP2 parameters of its own that are gathered just now."""
    return bool(_gathered_groups(module))


def unsharded_storages() -> set[int]:
    """Return the ids of the storages into which FSDP2 has gathered any parameters just now."""
    states = sys.modules.get("torch.distributed._composable_state")
    modules = list(states._module_state_mapping) if states else []
    parameters = [
        p for one in modules for group in _gathered_groups(one) for p in group.fsdp_params
    ]
    gathered = {id(storage_of(getattr(one, "_unsharded_param", None))) for one in parameters}
    return gathered - {id(storage_of(one.sharded_param)) for one in parameters} - {id(None)}
