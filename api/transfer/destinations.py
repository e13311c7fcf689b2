"""A destination says which boxes of a catalog's tensors one rank wants, and where they go."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from .catalog import Catalog
from .entries import Entry
from .named_tensors import NamedTensors, is_module


class Prepared(NamedTuple):
    """The entries that one run is to write, by their sources' names, and what else it does."""

    entries: Mapping[str, Entry]
    before: Callable[[], None] | None = None
    """What must precede the writes, once nothing can refuse the run any more."""
    finish: Callable[[], None] | None = None


class Unwritten(NamedTuple):
    """A tensor of a destination that no run would fill, under all its names."""

    names: tuple[str, ...]
    problem: str
    """The start of the error, unless `keep` names it."""
    is_partly_written: bool = False


class Destination(ABC):
    """One rank's `dst`. Its attributes are valid once it has been bound to a catalog."""

    names: Collection[str] = ()
    """The names that `keep` is matched against."""
    ties: Collection[tuple[str, ...]] = ()
    """The names of each of its weights that has several."""
    used: Collection[str] = ()
    """Further tensors that count as wanted, though it keeps none of their elements."""
    passed_over: Collection[str] = ()
    """The tensors that do not fit it, and that `keep` lets it do without."""
    whole: Collection[str] = ()
    """The tensors that it must get whole, only to keep a part of each."""
    casts: Collection[tuple[str, str]] = ()
    """Tensors of `whole` that it is known to copy with no arithmetic, each with the new dtype."""
    ignored: Collection[str] = ()
    """Tensors of `whole` that it is known never to read."""
    unwritten: Collection[Unwritten] = ()
    may_overlap = True
    """Whether its entries have to be checked for shared memory."""
    can_allocate = False
    """Whether its entries may be on the meta device until `allocate` is called."""

    @abstractmethod
    def bind(self, catalog: Catalog, is_kept: Callable[[str], bool]) -> Prepared:
        """Work out what it wants of a catalog, and return that as it is now."""

    @abstractmethod
    def current(self, fresh: Any = None) -> Prepared | None:
        """Return what a run is to write, in `fresh` if that is given.

        Returns None if it now wants something else, and so must be matched again.
        """

    def allocate(self, names: Collection[str], device: Any) -> None:
        """Give memory to these entries. `device` is for those that do not say where they belong."""
        raise NotImplementedError


class TensorDestination(Destination):
    """Existing tensors, in a mapping or a module. Unless `is_reused`, it is written at once."""

    def __init__(self, dst: Any, *, is_reused: bool) -> None:
        self._named = NamedTensors(dst, "dst", is_reused=is_reused)
        self.ties, self.can_allocate = self._named.ties, is_module(dst)

    def bind(self, catalog: Catalog, is_kept: Callable[[str], bool]) -> Prepared:
        if self.can_allocate:
            from .modules import unlisted_tensors

            problems = unlisted_tensors(self._named.given, self._named.entries)
            self.unwritten = [Unwritten((name,), problem) for name, problem in problems]
        self.names = {*self._named.entries, *(one.names[0] for one in self.unwritten)}
        return _prepared(self._named.entries)

    def current(self, fresh: Any = None) -> Prepared:
        return _prepared(self._named.current(fresh))

    def allocate(self, names: Collection[str], device: Any) -> None:
        from .modules import allocate

        allocate(self._named.given, [self._named.entries[name].value for name in names], device)
        self._named.current()  # some tensors may have been replaced


def _prepared(entries: Mapping[str, Entry]) -> Prepared:
    staged = [entry for entry in entries.values() if entry.is_staged]

    def finish() -> None:
        for entry in staged:
            entry.finish()

    return Prepared(entries, finish=finish if staged else None)
