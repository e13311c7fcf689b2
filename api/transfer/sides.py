"""Reads a transfer's `src` or `dst` on one rank: a mapping, a module or a function."""

import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from ..executor import listed
from ..ir.errors import ShardplanError, about, brief
from ..ir.garbage import collector_paused
from .entries import ANEW, Entry

Named = Mapping[str, Any] | Iterable[tuple[str, Any]] | Callable[..., Any] | None
SIDES = ("src", "dst")


class Side:
    """One rank's `src` or `dst`. A module or a function is read again for every run."""

    taken: Collection[str] = ()
    """The sources that a loader takes, even if a later one overwrites them."""
    whole: Collection[str] = ()
    """The sources that a loader gets whole."""

    @collector_paused()
    def __init__(self, given: Named, name: str) -> None:
        self.given, self.name = given, name
        named = self._named(given)
        self.is_module = _is_module(given)
        entries = {}
        # In one order on all ranks, as a ShardTensor's ranks may have to compare shapes.
        for key in sorted(named):
            with self.about(key):
                entries[key] = self._entry(named[key])
        self.entries = {key: entries[key] for key in named}
        self.tied = _tied_names(self.entries)
        """The names of tied weights, each with the first name of that weight."""
        self._shapes = {key: _shapes_of(entry) for key, entry in entries.items()}

    def let_go(self) -> None:
        """Drop what a function has returned, which would keep offloaded storage alive."""
        if callable(self.given) and not self.is_module and self.name == "src":
            self.entries = {key: entry.emptied() for key, entry in self.entries.items()}

    def _check_shapes(self, key: str, entry: Entry) -> None:
        if (now := _shapes_of(entry)) != (before := self._shapes[key]):
            raise ShardplanError(
                f"Its shard has shape {brief(now)[1:-1] or None}, but had "
                f"{brief(before)[1:-1] or None}; {ANEW}."
            )

    def before_a_run(self, fresh: Named) -> None:
        """Do what needs a call between ranks."""

    def before_writing(self) -> None:
        """Do what must precede a run's writes, once nothing can refuse the run any more."""

    def after_a_run(self, entries: Mapping[str, Entry]) -> Callable[[], None] | None:
        """Return what is left to do once a run has written these entries, if anything."""
        staged = [entry for entry in entries.values() if entry.is_staged]

        def finish() -> None:
            for entry in staged:
                entry.finish()

        return finish if staged else None

    def about(self, key: str) -> AbstractContextManager[None]:
        return about(f"Tensor {{}} of {self.name}", key)

    def for_a_run(self, fresh: Named) -> dict[str, Entry]:
        """Return the entries that a run is to use: those of `fresh`, if that is given."""
        if fresh is None and not callable(self.given):
            return self.entries
        named = self._named(self.given if fresh is None else fresh)
        if changed := sorted(named.keys() ^ self.entries.keys()):
            state = "new in" if changed[0] in named else "missing from"
            raise ShardplanError(
                f"{brief(changed[0])} is {state} {self.name}; list the same names as at "
                "construction."
            )
        entries = {}
        for key, entry in self.entries.items():
            with self.about(key):
                entries[key] = entry if named[key] is entry.value else entry.renewed(named[key])
                self._check_shapes(key, entries[key])
        if (self.tied or self.is_module) and _tied_names(entries) != self.tied:
            raise ShardplanError(f"Other weights of {self.name} are tied; {ANEW}.")
        if fresh is None and self.is_module:
            self.entries = entries  # or the old storage would stay alive
        return entries

    def _named(self, given: Any) -> dict[str, Any]:
        if _is_module(given):
            from .modules import tensors_of

            return tensors_of(given, self.name)
        if callable(given) and self.name == "src":
            given = given()
        try:
            named = dict(() if given is None else given)
        except (TypeError, ValueError, RuntimeError):
            raise ShardplanError(
                f"{self.name} is {brief(given)}, which is no mapping; pass {{name: tensor}} or a "
                "module."
            ) from None
        for key in named:
            if not isinstance(key, str):
                raise ShardplanError(
                    f"The name {brief(key)} in {self.name} is no string; use str()."
                )
        return named

    def _entry(self, value: Any) -> Entry:
        if isinstance(value, tuple | list) and len(value) == 2:
            return Entry(value[1], value[0])
        if not hasattr(value, "__torch_function__"):
            raise ShardplanError(
                f"A {type(value).__name__} does not say how it is laid out; pass (shard, layout)."
            )
        from .torch_entries import entry_of

        return entry_of(value, is_source=self.name == "src", in_module=self.is_module)


def _shapes_of(entry: Entry) -> list[tuple[int, ...]]:
    shapes = (tuple(getattr(shard, "shape", ())) for shard in listed(entry.shards()))
    return [shape for shape in shapes if 0 not in shape]


def is_loader(dst: Any) -> bool:
    return callable(dst) and not _is_module(dst)


def _is_module(given: Any) -> bool:
    return "torch" in sys.modules and isinstance(given, sys.modules["torch"].nn.Module)


def _tied_names(entries: Mapping[str, Entry]) -> dict[str, str]:
    """Find the names whose shards are the very same memory, in the same layout."""
    by_memory: dict[Hashable, list[str]] = {}
    for name, entry in entries.items():
        by_memory.setdefault(tuple(map(_memory_of, listed(entry.shards()))), []).append(name)
    tied: dict[str, str] = {}
    for first, *others in (names for memory, names in by_memory.items() if memory):
        if alike := [name for name in others if entries[name].lies_as(entries[first].where)]:
            tied |= dict.fromkeys([first, *alike], first)
    return tied


def _memory_of(shard: Any) -> Hashable:
    torch = sys.modules.get("torch")
    if not (torch and isinstance(shard, torch.Tensor) and shard.layout == torch.strided):
        return id(shard)
    start = id(shard.untyped_storage()), shard.storage_offset()
    return start, shard.shape, shard.stride(), shard.dtype
