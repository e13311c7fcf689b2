"""A catalog lists named tensors, and a source is a catalog with the means to read it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from ..ir.layout.layout import Layout, Shape

if TYPE_CHECKING:
    from torch import Tensor

    from ..executor.readers.reader import Reader

Tensors = Mapping[str, Sequence["Tensor"]]
"""A rank's shards of each tensor, as plain torch tensors."""


class TensorInfo(NamedTuple):
    """How a source holds one tensor. The layout's ranks are the source's own, or its files."""

    layout: Layout
    dtype: str

    @property
    def shape(self) -> Shape:
        return self.layout.shape


class Catalog(dict[str, TensorInfo]):
    """A source's tensors by name, in the source's order. It does not change once it is made."""

    def __init__(
        self,
        tensors: Mapping[str, TensorInfo],
        ties: Iterable[tuple[str, ...]] = (),
        narrowed_from: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(tensors)
        self.ties = tuple(ties)
        """The names of each weight that has several."""
        self.narrowed_from = narrowed_from or {}
        """The earlier dtype of each tensor that the source has cast to a narrower one."""
        self._tied = {name: names for names in self.ties for name in names}

    def names_of(self, name: str) -> tuple[str, ...]:
        """Return all the names of the weight that has this one."""
        return self._tied.get(name, (name,))

    @cached_property
    def numbers(self) -> dict[str, int]:
        """Each tensor's position, by which ranks refer to it in their reports."""
        return {name: number for number, name in enumerate(self)}


class Source(ABC):
    """Where tensors come from: the ranks of this job, a publisher, or files."""

    catalog: Catalog

    def check_is_readable(self, name: str) -> None:  # noqa: B027
        """Raise if a tensor is listed but cannot be read. Only wanted tensors are checked."""

    def are_equal(self, first: str, second: str, part: int, parts: int) -> bool:
        """Tell whether two tensors that the catalog does not tie are equal for good.

        Ranks share the work, so each compares only one of `parts` parts.
        """
        return False


class Transform(ABC):
    """Replaces some of a job's tensors by others that are computed from them before each run."""

    catalog: Catalog
    """All the source's tensors afterwards."""
    results: Collection[str]
    """The names of those that it writes."""

    @abstractmethod
    def run(self, shards: Tensors, out: Tensors) -> None:
        """Compute the results from a rank's shards, into `out`. All ranks call this."""


class PassiveSource(Source):
    """A source that runs no plan. Each rank of the destination reads what it needs by itself."""

    packs_below = 0
    """The size in bytes below which pieces should be read together."""
    is_remote = False
    """Whether it pays for ranks of one host to read common data once and pass it on."""

    @property
    def numbers(self) -> Mapping[str, int]:
        """The number by which its reader knows each tensor."""
        return self.catalog.numbers

    @abstractmethod
    def read_bytes(self, memory_limit: int | None) -> int:
        """Return the most bytes that one read may have."""


class Checkpoint(PassiveSource):
    """A source in files. Each format is a subclass, in a file of `checkpoints/`."""

    @abstractmethod
    def reader(self, memory_limit: int | None) -> "Reader":
        """Return a reader of its files."""
