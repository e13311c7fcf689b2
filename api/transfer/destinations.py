"""A destination says which boxes of a catalog's tensors one rank wants, and where they go."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any

from .catalog import Catalog
from .entries import Entry
from .named_tensors import NamedTensors


class Destination(ABC):
    """One rank's `dst`. Its attributes are valid once it has been bound to a catalog."""

    entries: Mapping[str, Entry]
    """What it wants, by the names of the source's tensors."""
    ties: Collection[tuple[str, ...]] = ()
    """The names of each of its weights that has several."""
    used: Collection[str] = ()
    """Further tensors that count as wanted, though it keeps none of their elements."""
    whole: Collection[str] = ()
    """The tensors that it must get whole, only to keep a part of each."""
    may_overlap = True
    """Whether its entries have to be checked for shared memory."""

    def bind(self, catalog: Catalog) -> None:  # noqa: B027
        """Work out what it wants, if that depends on what a source has."""

    @abstractmethod
    def current(self, fresh: Any = None) -> Mapping[str, Entry]:
        """Return the entries that a run is to write, which are those of `fresh` if given."""

    def before_writing(self) -> None:  # noqa: B027
        """Do what must precede a run's writes, once nothing can refuse the run any more."""

    @abstractmethod
    def after_writing(self, entries: Mapping[str, Entry]) -> Callable[[], None] | None:
        """Return what is left to do once a run has written these entries, if anything."""


class TensorDestination(Destination):
    """Existing tensors, in a mapping or a module."""

    def __init__(self, dst: Any) -> None:
        self._named = NamedTensors(dst, "dst")
        self.ties = self._named.ties

    @property
    def entries(self) -> Mapping[str, Entry]:  # type: ignore[override]
        return self._named.entries

    def current(self, fresh: Any = None) -> Mapping[str, Entry]:
        return self._named.current(fresh)

    def after_writing(self, entries: Mapping[str, Entry]) -> Callable[[], None] | None:
        staged = [entry for entry in entries.values() if entry.is_staged]

        def finish() -> None:
            for entry in staged:
                entry.finish()

        return finish if staged else None
