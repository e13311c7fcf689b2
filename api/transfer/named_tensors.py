"""Turns the values that one rank passes as `src` or `dst` into entries, and keeps them current."""

import sys
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ..executor import listed
from ..ir.caches import collector_paused
from ..ir.errors import ShardplanError, brief
from ..ir.layout.layout import Shape
from ..pytorch.private.fsdp import unsharded_storages
from ..pytorch.private.modules import storage_of
from ..pytorch.private.transformers import is_model
from ..shards import shapes_of
from .entries import START_AGAIN, Entry, Side, about_tensor
from .listing import Listing
from .values import Slot, ValueEntry

if TYPE_CHECKING:
    from torch.nn import Module

    from .staleness import Owners


class NamedTensors:
    """One rank's entries by name. A module, an optimizer or a function is read for every run."""

    @collector_paused()
    def __init__(self, given: Any, side: Side, *, is_reused: bool = True) -> None:
        """Unless it `is_reused`, the tensors are used at once, and so cannot go stale."""
        self.side, self.listing = side, Listing(given, side)
        self._latest = self.listing
        self.list_again()
        self._owners: Owners | None = None
        self.buffers: set[str] = set()
        """The entries that may differ between ranks, such as a module's buffers."""
        for prefix, module in self.listing.modules.items():
            from .modules import buffer_names

            self.buffers.update(prefix + name for name in buffer_names(module))
        for prefix, optimizer in self.listing.optimizers.items():
            self.buffers.update(prefix + name for name in optimizer.lists_of_names())
        loose = [*self.listing.fixed, *self.listing.temporary]
        if "torch" in sys.modules and loose:
            self._check_none_is_unsharded()
            if is_reused:
                from . import staleness

                tensors = {n: self.entries[n] for n in loose if not self.entries[n].is_value}
                self._owners = staleness.Owners(tensors, self.listing.given, self.listing.fixed)
                self.buffers |= self._owners.buffers

    def list_again(self) -> None:
        """Take the listing's values as they are now, whatever their names were before."""
        values, entries = self.listing.values(), {}
        shards = (
            value[0] if isinstance(value, tuple) and value else value for value in values.values()
        )
        self._in_numpy = "torch" not in sys.modules or any(
            isinstance(one, np.ndarray) for shard in shards for one in listed(shard)
        )
        # All ranks go in one order, as the ranks of a ShardTensor may have to compare shapes.
        for name in sorted(values):
            with about_tensor(name, self.side):
                entries[name] = self._entry(values[name], is_kept=name in self.listing.fixed)
        self.entries = {name: entries[name] for name in values}
        self.ties = _ties(self.entries)
        """The names of each weight that has several."""
        self._shapes = {name: _filled_shapes(entry) for name, entry in entries.items()}

    def models(self) -> dict[str, tuple["Module", list[str]]]:
        """Return the transformers models that no conversion is applied to, with their entries."""
        found = {}
        for prefix, module in self.listing.modules.items():
            from .modules import unwrapped

            if is_model(unwrapped(module)) and not prefix.startswith((*self.listing.conversions,)):
                own = (name for name in self.entries if name not in self.listing.fixed)
                found[prefix] = module, [name for name in own if name.startswith(prefix)]
        return found

    def _check_none_is_unsharded(self) -> None:
        temporary = unsharded_storages()
        for name, entry in self.entries.items() if temporary else ():
            if any(id(storage_of(shard)) in temporary for shard in listed(entry.shards())):
                raise ShardplanError(
                    f"Tensor {brief(name)} of {self.side} is a copy that FSDP2 has gathered and "
                    "will drop; call reshard() first, and list the parameters again."
                )

    def release(self) -> None:
        """Drop what functions have returned, which would keep offloaded storage alive."""
        for name in self.listing.temporary & self.entries.keys():
            self.entries[name] = self.entries[name].emptied()

    def current(self, fresh: Any = None) -> dict[str, Entry]:
        """Return the entries that a run is to use, which are those of `fresh` if that is given."""
        listing = self.listing if fresh is None else Listing(fresh, self.side)
        if self.side == "dst":
            self._latest = listing
        if fresh is None and not listing.is_live:
            if self._owners:
                self._owners.check(self.entries, self.side)
            return self.entries
        if listing.functions not in ([], self.listing.functions):
            raise ShardplanError(f"{self.side} has another conversion now; {START_AGAIN}.")
        values = listing.values()
        if changed := sorted(values.keys() ^ self.entries.keys()):
            state = "new in" if changed[0] in values else "missing from"
            raise ShardplanError(
                f"{brief(changed[0])} is {state} {self.side}; list the same names as at "
                "construction."
            )
        entries = {}
        for name, entry in self.entries.items():
            with about_tensor(name, self.side):
                is_same = values[name] is entry.value
                entries[name] = entry if is_same else entry.renewed(values[name])
                self._check_shapes(name, entries[name])
        if self._owners:
            self._owners.check(entries, self.side)
        if (self.ties or listing.modules) and _ties(entries) != self.ties:
            raise ShardplanError(f"Other weights of {self.side} are tied; {START_AGAIN}.")
        if fresh is None:  # or the old storage would stay alive
            self.entries |= {n: one for n, one in entries.items() if n not in listing.temporary}
        return entries

    def take_last_steps(self) -> list[Callable[[], None]]:
        """Return what ends a run into the entries of `current`, and let go of its fresh tensors."""
        listing, self._latest = self._latest, self.listing
        return list(listing.last_steps())

    def replaced(self) -> list[str]:
        """Name the tensors in whose place the caller's mappings now have others."""
        now = Listing(self.listing.given, self.side).fixed
        pairs = ((n, old, now.get(n, old)) for n, old in self.listing.fixed.items())
        return [name for name, old, new in pairs if old is not new and not isinstance(old, Slot)]

    def _check_shapes(self, name: str, entry: Entry) -> None:
        if (now := _filled_shapes(entry)) != (before := self._shapes[name]):
            raise ShardplanError(
                f"Its shard has shape {brief(now)[1:-1] or None}, but had "
                f"{brief(before)[1:-1] or None}; {START_AGAIN}."
            )

    def _entry(self, value: Any, *, is_kept: bool) -> Entry:
        if isinstance(value, Entry):
            return value
        if isinstance(value, Slot):
            is_source = self.side == "src"
            return ValueEntry(value, is_source=is_source, in_numpy=self._in_numpy, words=None)
        if isinstance(value, tuple | list) and len(value) == 2:
            return Entry(value[1], value[0])
        if hasattr(value, "__torch_function__"):
            from .torch_entries import entry_of

            return entry_of(value, is_source=self.side == "src", is_kept=is_kept)
        if not hasattr(value, "shape"):
            raise ShardplanError(
                f"{brief(value)} is not a tensor; pass one, a pair (shard, layout), or a number."
            )
        return Entry.whole(value)


def _filled_shapes(entry: Entry) -> list[Shape]:
    shapes = () if entry.is_value else shapes_of(entry.shards())
    return [shape for shape in shapes if 0 not in shape]


def _ties(entries: Mapping[str, Entry]) -> tuple[tuple[str, ...], ...]:
    """Find the names whose shards are the very same memory, in the same layout."""
    by_memory: dict[Hashable, list[str]] = {}
    for name, entry in entries.items():
        shards = () if entry.is_value else listed(entry.shards())
        by_memory.setdefault(tuple(map(_memory_of, shards)), []).append(name)
    ties = []
    for first, *others in (names for memory, names in by_memory.items() if memory):
        if tied := [name for name in others if entries[name].has_place(entries[first].where)]:
            ties.append((first, *tied))
    return tuple(ties)


def _memory_of(shard: Any) -> Hashable:
    torch = sys.modules.get("torch")
    if not (torch and isinstance(shard, torch.Tensor) and shard.layout == torch.strided):
        return id(shard)
    start = id(shard.untyped_storage()), shard.storage_offset()
    return start, shard.shape, shard.stride(), shard.dtype
