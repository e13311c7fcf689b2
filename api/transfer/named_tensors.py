"""Reads the tensors that one rank passes as `src` or `dst`: a mapping, a module or a function."""

import sys
from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Literal

from ..executor import listed
from ..ir.caches import collector_paused
from ..ir.errors import ShardplanError, about, brief
from ..ir.layout.layout import Shape
from ..pytorch.private.modules import storage_of, unsharded_storages
from ..shards import shapes_of
from .entries import START_AGAIN, Entry

if TYPE_CHECKING:
    from .staleness import Owners

Side = Literal["src", "dst"]


def about_tensor(name: str, side: Side) -> AbstractContextManager[None]:
    """Start the errors of a block with the tensor that they are about."""
    return about(f"Tensor {{}} of {side}", name)


def local_shards(entry: Entry, name: str, side: Side) -> Any:
    """Return `entry.local()`, and name the tensor if that raises."""
    try:
        return entry.local()
    except ShardplanError:
        with about_tensor(name, side):  # which would be slow to enter for every tensor of a run
            raise


class NamedTensors:
    """One rank's entries by name. A module or a function is read again for every run."""

    @collector_paused()
    def __init__(self, given: Any, side: Side, *, is_reused: bool = True) -> None:
        """Unless it `is_reused`, the tensors are used at once, and so cannot go stale."""
        self.given, self.side = given, side
        values = self._values(given)
        self._is_module = is_module(given)
        entries = {}
        # All ranks go in one order, as the ranks of a ShardTensor may have to compare shapes.
        for name in sorted(values):
            with about_tensor(name, side):
                entries[name] = self._entry(values[name])
        self.entries = {name: entries[name] for name in values}
        self.ties = _ties(self.entries)
        """The names of each weight that has several."""
        self._shapes = {name: _filled_shapes(entry) for name, entry in entries.items()}
        self._owners: Owners | None = None
        self.buffers: Collection[str] = ()
        """The names of the entries that are known to be a module's buffers."""
        if self._is_module:
            self.buffers = {name for name, _ in given.named_buffers(remove_duplicate=False)}
        elif "torch" in sys.modules:
            self._check_none_is_unsharded()
            if is_reused:
                from . import staleness

                owners = staleness.Owners(self.entries, given)
                self.buffers, self._owners = owners.buffers, None if callable(given) else owners

    def _check_none_is_unsharded(self) -> None:
        temporary = unsharded_storages()
        for name, entry in self.entries.items() if temporary else ():
            if any(id(storage_of(shard)) in temporary for shard in listed(entry.shards())):
                raise ShardplanError(
                    f"Tensor {brief(name)} of {self.side} is a copy that FSDP2 has gathered and "
                    "will drop; call reshard() first, and list the parameters again."
                )

    def release(self) -> None:
        """Drop what a function has returned, which would keep offloaded storage alive."""
        if callable(self.given) and not self._is_module:
            self.entries = {name: entry.emptied() for name, entry in self.entries.items()}

    def current(self, fresh: Any = None) -> dict[str, Entry]:
        """Return the entries that a run is to use, which are those of `fresh` if that is given."""
        if fresh is None and not callable(self.given):
            if self._owners:
                self._owners.check(self.entries, self.side)
            return self.entries
        values = self._values(self.given if fresh is None else fresh)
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
        if (self.ties or self._is_module) and _ties(entries) != self.ties:
            raise ShardplanError(f"Other weights of {self.side} are tied; {START_AGAIN}.")
        if fresh is None and self._is_module:
            self.entries = entries  # or the old storage would stay alive
        return entries

    def _check_shapes(self, name: str, entry: Entry) -> None:
        if (now := _filled_shapes(entry)) != (before := self._shapes[name]):
            raise ShardplanError(
                f"Its shard has shape {brief(now)[1:-1] or None}, but had "
                f"{brief(before)[1:-1] or None}; {START_AGAIN}."
            )

    def _values(self, given: Any) -> dict[str, Any]:
        if is_module(given):
            from .modules import tensors_of

            return tensors_of(given, self.side)
        if callable(given) and self.side == "src":
            given = given()
        # torch's own generators change nothing, and checking them would make the host wait.
        is_torchs = getattr(given, "__qualname__", "").startswith("Module.named_")
        if isinstance(given, Iterator) and "torch" in sys.modules and not is_torchs:
            from .staleness import drained

            given = drained(given, self.side)
        try:
            values = dict(() if given is None else given)
        except (TypeError, ValueError, RuntimeError):
            raise ShardplanError(
                f"{self.side} is {brief(given)}, which is not a mapping; pass {{name: tensor}} "
                "or a module."
            ) from None
        for name in values:
            if not isinstance(name, str):
                raise ShardplanError(
                    f"The name {brief(name)} in {self.side} is not a string; use str()."
                )
        return values

    def _entry(self, value: Any) -> Entry:
        if isinstance(value, tuple | list) and len(value) == 2:
            return Entry(value[1], value[0])
        if hasattr(value, "__torch_function__"):
            from .torch_entries import entry_of

            return entry_of(value, is_source=self.side == "src", is_kept=not callable(self.given))
        if not hasattr(value, "shape"):
            raise ShardplanError(
                f"{brief(value)} is not a tensor; pass one, or a pair (shard, layout)."
            )
        return Entry.whole(value)


def _filled_shapes(entry: Entry) -> list[Shape]:
    return [shape for shape in shapes_of(entry.shards()) if 0 not in shape]


def is_module(given: object) -> bool:
    return "torch" in sys.modules and isinstance(given, sys.modules["torch"].nn.Module)


def _ties(entries: Mapping[str, Entry]) -> tuple[tuple[str, ...], ...]:
    """Find the names whose shards are the very same memory, in the same layout."""
    by_memory: dict[Hashable, list[str]] = {}
    for name, entry in entries.items():
        by_memory.setdefault(tuple(map(_memory_of, listed(entry.shards()))), []).append(name)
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
