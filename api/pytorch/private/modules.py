"""The private names of modules and views that shardplan uses. This loads no torch."""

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


def has_tensor_tables(module: "Module") -> bool:
    """Tell whether a module has tables of its own, which it lacks until `__init__` has run."""
    return "_buffers" in vars(module)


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


def submodule_table(module: "Module") -> dict[str, Any]:
    """Return the very dict in which a module keeps its children."""
    return module._modules


def bare_copy(module: "Module", kind: Any) -> Any:
    """Return a module of a class with another's attributes, and no tensors, children or hooks."""
    copy = object.__new__(kind)
    vars(copy).update(vars(module) | vars(sys.modules["torch"].nn.Module()))
    copy._non_persistent_buffers_set = set(module._non_persistent_buffers_set)
    return copy


# The names under which torch.compile, checkpointing and FSDP1 keep the module that they wrap.
WRAPPED_NAMES = frozenset(("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"))
