"""Notices when a tensor that a caller has listed no longer shows the model's present values."""

import gc
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..executor import listed, overlapping_pairs
from ..ir.errors import ShardplanError, brief
from ..pytorch.private.fsdp import unsharded_storages
from ..pytorch.private.modules import (
    base_of,
    has_tensor_tables,
    holders_of,
    local_tensor,
    storage_of,
    tensor_tables,
    version_of,
)
from ..pytorch.wrappers import is_wrapper
from .entries import Entry, extent_of, sample_slices


class _Owner(NamedTuple):
    """Another tensor on a listed shard's storage, such as the parameter behind a state dict's."""

    current: Callable[[], Tensor | None]
    is_buffer: bool = False


class Owners:
    """The tensors with which some entries shared their storage when they were listed.

    An alias made by `detach()` or `.data` has no reference to its parameter, so the owners are
    found once by searching the objects that the garbage collector tracks.
    """

    def __init__(self, entries: Mapping[str, Entry], given: object, kept: Collection[str]) -> None:
        """Only the entries in `kept` can go stale, as the others are listed anew for each run."""
        shards = [
            (name, storage)
            for name, entry in entries.items()
            for shard in listed(entry.shards())
            if (storage := storage_of(shard)) is not None and storage.nbytes()
        ]
        listed_ids = {id(shard) for entry in entries.values() for shard in listed(entry.shards())}
        listings = Counter(id(storage) for _, storage in shards)
        found = _owners_of(set(listings), listed_ids, given)
        self._watched = [
            (name, weakref.ref(storage), found[id(storage)])
            for name, storage in shards
            if id(storage) in found
        ]
        self.buffers = {name for name, _, owner in self._watched if owner.is_buffer}
        """The entries that are buffers of some module."""
        self._watched = [one for one in self._watched if one[0] in kept]
        # gc.freeze() hides owners. Those of a module's state dict can still be counted.
        self._counted = [
            (name, weakref.ref(storage), listings[id(storage)])
            for name, storage in (shards if hasattr(given, "_metadata") else ())
            if id(storage) not in found and holders_of(storage) > listings[id(storage)]
        ]

    def check(self, entries: Mapping[str, Entry], side: str) -> None:
        """Refuse an entry that has stayed on storage which its owner has left."""
        for name, storage, owner in self._watched:
            tensor = owner.current()
            if tensor is None or (now := storage_of(tensor)) is storage():
                continue
            # FSDP2 swaps its parameters only for as long as they are gathered.
            if _is_on(entries[name], storage()) and id(now) not in unsharded_storages():
                raise _stale(name, side)
        for name, storage, listings in self._counted:
            if _is_on(entries[name], storage()) and holders_of(storage()) <= listings:
                raise _stale(name, side)


def _is_on(entry: Entry, storage: object) -> bool:
    return storage is not None and any(storage_of(s) is storage for s in listed(entry.shards()))


def _stale(name: str, side: str) -> ShardplanError:
    return ShardplanError(
        f"Tensor {brief(name)} of {side} is on storage that its model no longer uses, as a state "
        "dict is after an offload; pass the module, or a function such as model.state_dict."
    )


def _owners_of(storages: set[int], listed_ids: set[int], given: object) -> dict[int, _Owner]:
    """Find an owner for each storage: a module's tensor, else a parameter, else any other.

    The search meets every object of the process, even one that is half built or half freed.
    """
    if not storages:
        return {}
    objects = gc.get_objects()
    if isinstance(model := getattr(given, "__self__", None), nn.Module):
        objects += model.modules()  # gc.freeze() may have hidden these
    kinds = set(map(type, objects))
    wanted = {Tensor, nn.Parameter, *(kind for kind in kinds if issubclass(kind, nn.Module))}
    by_priority: list[dict[int, _Owner]] = [{}, {}, {}]
    for one in [one for one in objects if type(one) in wanted]:
        if type(one) is nn.Parameter or type(one) is Tensor:
            storage = id(storage_of(one))
            if storage in storages and id(one) not in listed_ids and base_of(one) is None:
                # Module.to() cannot swap a parameter that has a weak reference.
                current = weakref.ref(one) if type(one) is Tensor else partial(lambda p: p, one)
                by_priority[type(one) is nn.Parameter][storage] = _Owner(current)
            continue
        for is_buffer, table in enumerate(tensor_tables(one) if has_tensor_tables(one) else ()):
            for key, tensor in list(table.items()):  # another thread may be adding to it
                if (storage := id(storage_of(tensor))) in storages:
                    current = partial(_attribute, weakref.ref(one), is_buffer, key)
                    by_priority[2][storage] = _Owner(current, bool(is_buffer))
    return by_priority[0] | by_priority[1] | by_priority[2]


def _attribute(module: "weakref.ref[nn.Module]", table: int, key: str) -> Tensor | None:
    return None if (alive := module()) is None else tensor_tables(alive)[table].get(key)


def drained(pairs: Iterator[tuple[str, Any]], side: str) -> Iterable[tuple[str, Any]]:
    """Read an iterator to its end, and refuse a tensor that it changes after yielding it."""
    seen = []
    for name, value in pairs:
        shards = listed(value[0] if isinstance(value, tuple | list) and value else value)
        seen.append((name, value, shards, [_state_of(shard) for shard in shards]))
    differences = []
    packed = _packed_storages(shard for _, _, shards, _ in seen for shard in shards)
    for name, _, shards, states in seen:
        for shard, (version, before) in zip(shards, states, strict=True):
            now, after = _state_of(shard)
            is_written = version != now and id(storage_of(shard)) not in packed
            if is_written or before.shape != after.shape or before.device != after.device:
                raise _changed(name, side)
            differences.append((name, (before != after).any()))
    # One transfer from each device answers for all tensors.
    for device in {differs.device for _, differs in differences}:
        own = [pair for pair in differences if pair[1].device == device]
        for (name, _), differs in zip(own, torch.stack([d for _, d in own]).tolist(), strict=True):
            if differs:
                raise _changed(name, side)
    return [(name, value) for name, value, _, _ in seen]


def _packed_storages(shards: Iterable[Any]) -> set[int]:
    """Find the storages with several disjoint shards. A write to one raises all their versions."""
    extents = defaultdict(list)
    for shard in map(local_tensor, shards):
        if type(shard) is Tensor and (storage := storage_of(shard)) is not None:
            extents[id(storage)].append(extent_of(shard))
    several = {key: own for key, own in extents.items() if len(own) > 1}
    return {key for key, own in several.items() if next(overlapping_pairs(own), None) is None}


def _changed(name: str, side: str) -> ShardplanError:
    return ShardplanError(
        f"Tensor {brief(name)} of {side} has changed since its generator yielded it, and tensors "
        "are read only after the last; yield a copy, or a tensor that stays as it is."
    )


def _state_of(shard: Any) -> tuple[int | None, Tensor]:
    """Return a shard's version, and a sample of its bytes, as `.data` has no version."""
    local = local_tensor(shard)
    if isinstance(local, np.ndarray):
        data = bytearray(local[sample_slices(local.shape)[0]].tobytes())
        return None, torch.from_numpy(np.frombuffer(data, np.uint8))
    storage = storage_of(local)
    if storage is None or not storage.nbytes() or local.is_meta or is_wrapper(local):
        return version_of(shard), torch.empty(0, device="cpu")
    sample = local.detach()[sample_slices(local.shape)[0]]
    copy = torch.empty(sample.numel(), dtype=sample.dtype, device=sample.device)
    copy.view(sample.shape).copy_(sample)
    return version_of(shard), copy.view(torch.uint8)
