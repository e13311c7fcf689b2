"""Lists a module's tensors without its wrappers, and gives memory to those on the meta device."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ..ir.errors import ShardplanError, brief
from ..ir.geometry.strided_copies import Copy
from ..pytorch.private import fsdp
from ..pytorch.private.modules import (
    WRAPPED_NAMES,
    bare_copy,
    base_of,
    non_persistent_buffers,
    submodule_table,
    tensor_tables,
)
from ..shards.views import target_boxes, viewed
from .entries import Entry, Views, is_meta

_PARALLEL = nn.parallel.DistributedDataParallel, nn.DataParallel


def _wrapped_name(module: nn.Module) -> str | None:
    """Name the child that a module only wraps, as torch.compile, DDP and checkpointing do."""
    if isinstance(module, _PARALLEL):
        return "module"
    return next(iter(WRAPPED_NAMES.intersection(submodule_table(module))), None)


def unwrapped(module: nn.Module) -> nn.Module:
    while name := _wrapped_name(module):
        module = submodule_table(module)[name]
    return module


def named_parts(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield each module that is no wrapper, with the prefix of its tensors' names."""
    yield prefix, (module := unwrapped(module))
    for name, child in submodule_table(module).items():
        if child is not None:
            yield from named_parts(child, f"{prefix}{name}.")


def _without_wrappers(module: Any, name: str) -> str:
    """Clean a name from a state dict, from which some wrappers have already removed themselves."""
    kept = []
    for word in name.split("."):
        wrapped = None
        while module is not None and wrapped != word and (wrapped := _wrapped_name(module)):
            module = submodule_table(module)[wrapped]
        if wrapped != word:
            kept.append(word)
            module = None if module is None else submodule_table(module).get(word)
    return ".".join(kept)


def _named(module: nn.Module, table: int) -> Iterator[tuple[str, Tensor]]:
    for prefix, part in named_parts(module):
        for name, tensor in tensor_tables(part)[table].items():
            if tensor is not None and not fsdp.is_flattened(tensor):
                yield prefix + name, tensor


def parameter_names(module: nn.Module) -> dict[Tensor, str]:
    """Give each parameter its first name."""
    for part in module.modules():
        fsdp.reshard(part)
    return {tensor: name for name, tensor in reversed(list(_named(module, 0)))}


def buffer_names(module: nn.Module) -> list[str]:
    return [name for name, _ in _named(module, 1)]


def tensors_of(module: nn.Module, side: str) -> dict[str, Any]:
    """Return a module's parameters and persistent buffers, by their names in its state dict."""
    parts = list(module.modules())
    for part in parts:
        fsdp.reshard(part)
    if any(map(fsdp.is_fsdp1, parts)):
        return _tensors_under_fsdp1(module, side)
    state = module.state_dict(keep_vars=True)
    named = {name: value for name, value in state.items() if not name.endswith("_extra_state")}
    if any(map(_wrapped_name, parts)):
        named = {_without_wrappers(module, name): value for name, value in named.items()}
    if side == "dst":
        own = set(map(id, chain(module.parameters(), module.buffers())))
        for name, value in named.items():
            if own.isdisjoint((id(value), id(base_of(value)))):
                raise ShardplanError(
                    f"The state dict of dst makes {brief(name)} anew, so writing to it would not "
                    "change the module; pass {name: tensor} with the module's own tensors."
                )
    return named


def _flat_ranges(module: nn.Module, *, to_write: bool) -> dict[nn.Module, list[fsdp.FlatRange]]:
    """Return what this rank holds of each module's parameters that FSDP1 has flattened."""
    ranges: dict[nn.Module, list[fsdp.FlatRange]] = {}
    for wrapper in filter(fsdp.is_fsdp1, module.modules()):
        if fsdp.is_summoned(wrapper) or fsdp.has_dtensors(wrapper):
            raise ShardplanError(
                "The FSDP1 module is inside summon_full_params, or has flattened DTensors; pass "
                "its sharded state dict."
            )
        for one in fsdp.flat_ranges(wrapper, to_write=to_write):
            ranges.setdefault(one.owner, []).append(one)
    return ranges


def _tensors_under_fsdp1(module: nn.Module, side: str) -> dict[str, Any]:
    """List a module's tensors without its state dict, which would gather them."""
    ranges, named = _flat_ranges(module, to_write=side == "dst"), dict[str, Any]()
    for prefix, part in named_parts(module):
        for _, name, shape, start, values in ranges.get(part, ()):
            copy = Copy.of_all(len(values))._replace(target=start)
            if len(values) or not math.prod(shape):
                stored = target_boxes([(0, copy)], shape) if len(values) else []
                views = [viewed(values, own.view) for _, own in stored]
                named[prefix + name] = Views([box for box, _ in stored], views, None, shape)
        for name, tensor in chain(*(table.items() for table in tensor_tables(part))):
            is_left_out = tensor is None or name in non_persistent_buffers(part)
            is_flat = any(name == one.name for one in ranges.get(part, ()))
            if not (is_left_out or is_flat or fsdp.is_flattened(tensor)):
                named[prefix + name] = tensor
    return named


def outline_of(module: nn.Module) -> nn.Module:
    """Copy a module as it was before it was sharded and wrapped, with whole meta tensors."""
    ranges, copies = _flat_ranges(module, to_write=False), dict[int, Any]()

    def on_meta(tensor: Any) -> Any:
        if isinstance(tensor, Tensor) and id(tensor) not in copies:
            meta = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            copies[id(tensor)] = (
                nn.Parameter(meta, False) if isinstance(tensor, nn.Parameter) else meta
            )
        return copies[id(tensor)] if isinstance(tensor, Tensor) else tensor

    def outline(part: nn.Module) -> nn.Module:
        part = unwrapped(part)
        copy: nn.Module = bare_copy(part, fsdp.original_class(part))
        vars(copy).update({name: on_meta(value) for name, value in vars(copy).items()})
        for table, own in zip(tensor_tables(copy), tensor_tables(part), strict=True):
            table.update({n: on_meta(one) for n, one in own.items() if not fsdp.is_flattened(one)})
        for _, name, shape, _, values in ranges.get(part, ()):
            vars(copy).pop(name, None)
            meta = nn.Parameter(torch.empty(shape, dtype=values.dtype, device="meta"), False)
            tensor_tables(copy)[0][name] = copies.setdefault(id(values), meta)
        for name, child in submodule_table(part).items():
            submodule_table(copy)[name] = None if child is None else outline(child)
        return copy

    return outline(module)


def unlisted_tensors(module: nn.Module, entries: Mapping[str, Entry]) -> Iterator[tuple[str, str]]:
    """Name what a module needs values for and its state dict lacks, each with the problem."""
    values = [entry.value for entry in entries.values()]
    listed = {id(tensor) for value in values for tensor in (value, base_of(value))}
    for parameter, name in parameter_names(module).items():
        if id(parameter) not in listed:
            advice = "list it there"
            yield name, f"The parameter {brief(name)} is not in the state dict of dst; {advice}"
    for prefix, part in named_parts(module):
        for key, tensor in chain(tensor_tables(part)[1].items(), vars(part).items()):
            if isinstance(tensor, Tensor) and tensor.is_meta and id(tensor) not in listed:
                problem = f"{brief(prefix + key)} of dst is on the meta device and in no state dict"
                yield prefix + key, f"{problem}; set it first, on a real device"


def allocate(module: nn.Module, tensors: Iterable[tuple[Any, bool]], usual_device: Any) -> None:
    """Give some of a module's meta tensors memory, in place, so that tied ones stay tied.

    Each comes with whether it needs zeros. A DTensor goes to its mesh's device. Any other goes
    where the module's real parameters are, or to the default device if one is set, or else to
    `usual_device`.
    """
    default = torch.get_default_device()
    chosen = usual_device if default.type in ("cpu", "meta") else default
    plain_device = next((p.device for p in module.parameters() if not p.is_meta), chosen)
    with torch.no_grad(), torch.inference_mode(False):
        for tensor, needs_zeros in tensors:
            owner = tensor if (base := base_of(tensor)) is None else base
            if is_meta(owner):
                mesh = getattr(owner, "device_mesh", None)
                make = torch.zeros_like if needs_zeros else torch.empty_like
                new = make(owner, device=mesh.device_type if mesh else plain_device)
                if isinstance(owner, nn.Parameter):
                    new = nn.Parameter(new, owner.requires_grad)
                vars(new).update(vars(owner))
                _replace(module, owner, new)
    module.to()  # FSDP2 looks its parameters' memory up again after any conversion


def _replace(module: nn.Module, old: Tensor, new: Tensor) -> None:
    try:
        torch.utils.swap_tensors(old, new)
    except RuntimeError:  # something holds a weak reference to it, as an RNN does
        for part in module.modules():
            for table in tensor_tables(part):
                for name in [name for name, tensor in table.items() if tensor is old]:
                    setattr(part, name, new)
