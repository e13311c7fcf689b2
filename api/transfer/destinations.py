"""A destination says which boxes of a catalog's tensors one rank wants, and where they go."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from ..ir.layout.layout import Shape
from .catalog import Catalog
from .entries import Entry, Unwritten
from .peers import Peers
from .signatures import Sketches


class Prepared(NamedTuple):
    """The entries that one run is to write, by their sources' names, and what else it does."""

    entries: Mapping[str, Entry]
    before: Callable[[], None] | None = None
    """What must precede the writes, once nothing can refuse the run any more."""
    finish: Callable[[], None] | None = None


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
    not_needed: Collection[str] = ()
    """Tensors that it does without by design, so that even a strict match passes over them."""
    changes: Collection[str] = ()
    """A line for each of its tensors that takes another name or shape."""

    def sketch(self, rank: int) -> Sketches:
        """Describe its tensors if it has a conversion, which needs those of all ranks."""
        return None

    def meet(
        self, peers: Peers, signatures: Mapping[str, tuple[Shape, str]]
    ) -> tuple[str, str] | None:
        """Learn of the ranks that it is matched among, and of the tensors that they convert.

        Returns the fingerprint of its index map, if it has one.
        """
        return None

    def shapes(self) -> dict[str, Shape | None]:
        """Name the tensors that it takes, with their shapes, as far as it knows before `bind`."""
        return {}

    def meshes(self) -> dict[str, Any]:
        """Return the DeviceMesh of each of its tensors, or None for one that has none."""
        return {}

    def own_names(self, name: str) -> Collection[str]:
        """Name its tensors that take a source's tensor, if it knows that by other names."""
        return ()

    @abstractmethod
    def bind(self, catalog: Catalog, is_kept: Callable[[str], bool]) -> Prepared:
        """Work out what it wants of a catalog, and return that as it is now."""

    def open(self) -> None:  # noqa: B027
        """Get ready for `current`, once a subscriber is sure of the version that it will write."""

    @abstractmethod
    def current(self, fresh: Any = None) -> Prepared | None:
        """Return what a run is to write, in `fresh` if that is given.

        Returns None if it now wants something else, and so must be matched again.
        """

    def replaced(self) -> list[str]:
        """Name the tensors in whose place the caller's mappings now have others."""
        return []

    def can_allocate(self, name: str) -> bool:
        """Tell whether an entry may be on the meta device until `allocate` is called."""
        return False

    def allocate(self, names: Collection[str], device: Any) -> None:  # noqa: B027
        """Give memory to these entries. `device` is for those that do not say where they belong."""
