"""The private names of FSDP1 and FSDP2 that shardplan uses. This loads no torch."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from .modules import storage_of

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module


def _gathered_groups(module: Any) -> list[Any]:
    if not hasattr(type(module), "_get_fsdp_state"):
        return []
    state = module._get_fsdp_state()
    # Older releases of torch give a module at most one group.
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else None
    return [
        group for group in groups or [state._fsdp_param_group] if group and not group.is_sharded
    ]


def reshard(module: Any) -> None:
    """Free a module's own parameters if FSDP2 has gathered them, as its `state_dict` does."""
    for group in _gathered_groups(module):
        group._to_sharded()


def unsharded_storages() -> set[int]:
    """Return the ids of the storages into which FSDP2 has gathered any parameters just now."""
    states = sys.modules.get("torch.distributed._composable_state")
    modules = list(states._module_state_mapping) if states else []
    parameters = [
        p for one in modules for group in _gathered_groups(one) for p in group.fsdp_params
    ]
    gathered = {id(storage_of(getattr(one, "_unsharded_param", None))) for one in parameters}
    return gathered - {id(storage_of(one.sharded_param)) for one in parameters} - {id(None)}


def original_class(module: Any) -> type:
    """Return the class that a module had before FSDP2 gave it a subclass."""
    kind = type(module)
    return kind.__mro__[2] if hasattr(kind, "_get_fsdp_state") else kind


class FlatRange(NamedTuple):
    """What this rank holds of one parameter that FSDP1 has flattened."""

    owner: "Module"
    name: str
    shape: tuple[int, ...]
    start: int
    """The position of the first of `values` in the flattened parameter."""
    values: "Tensor"


def is_fsdp1(module: object) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel)


def is_flattened(parameter: object) -> bool:
    return getattr(parameter, "_fsdp_flattened", False) or getattr(
        parameter, "_is_flat_param", False
    )


def is_summoned(module: Any) -> bool:
    """Tell whether an FSDP1 module is inside `summon_full_params`."""
    return bool(module.training_state.name == "SUMMON_FULL_PARAMS")


def has_dtensors(module: Any) -> bool:
    """Tell whether an FSDP1 module has flattened the shards of tensor parallelism."""
    return bool(module._handle and any(module._handle.flat_param._param_extensions))


def flat_ranges(module: Any, *, to_write: bool) -> Iterator[FlatRange]:
    """Yield an FSDP1 module's own parameters. `to_write` drops a gathered copy of them."""
    if (handle := module._handle) is None:
        return
    flat = handle.flat_param
    has_run = hasattr(flat, "_local_shard")
    if to_write and has_run and handle.uses_sharded_strategy and not handle.needs_unshard():
        sys.modules["torch.distributed.fsdp._runtime_utils"]._reshard(module, handle, True)
    shard, found = (flat._local_shard if has_run else flat).detach(), {}
    for (name, owner, _), shape, place in zip(
        flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True
    ):
        values = shard.narrow(0, place.offset_in_shard or 0, place.numel_in_shard or 0)
        found[owner, name] = FlatRange(
            owner, name, tuple(shape), place.intra_param_start_idx or 0, values
        )
    yield from found.values()
    for name, owner, _, first_name, first_owner, _ in flat._shared_param_infos:
        yield found[first_owner, first_name]._replace(owner=owner, name=name)
