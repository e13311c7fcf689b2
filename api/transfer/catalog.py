"""A catalog lists named tensors, and a source is a catalog with the means to read it."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..ir.layout.layout import Layout, Shape, shard_table

if TYPE_CHECKING:
    from torch import Tensor

    from ..executor.readers.files import FileReader, InFile

# What is staged at a time stays in the processor's cache between the read and the copy.
STAGED_BYTES, _READ_BYTES = 2**22, 2**28

Tensors = Mapping[str, Sequence["Tensor"]]
"""A rank's shards of each tensor, as plain torch tensors."""


class TensorInfo(NamedTuple):
    """How a source holds one tensor. The layout's ranks are the source's own, or its files."""

    layout: Layout
    dtype: str
    unsplit: Shape | None = None
    """The tensor's shape, if the layout has some of its dims split into several."""
    is_value: bool = False
    """Whether it carries a plain value, such as a number."""

    @property
    def shape(self) -> Shape:
        return self.layout.shape if self.unsplit is None else self.unsplit

    @property
    def can_be_split(self) -> bool:
        """Whether a destination may ask for boxes in a shape with further dims."""
        return not shard_table(self.layout).op


class Catalog(dict[str, TensorInfo]):
    """A source's tensors by name, in the source's order. It does not change once it is made."""

    def __init__(
        self,
        tensors: Mapping[str, TensorInfo],
        ties: Iterable[tuple[str, ...]] = (),
        narrowed_from: Mapping[str, str] | None = None,
        *,
        is_as_saved: bool = False,
    ) -> None:
        super().__init__(tensors)
        self.is_as_saved = is_as_saved
        """Whether a transformers model takes it for its checkpoint, if names leave that open."""
        self.ties = tuple(ties)
        """The names of each weight that has several."""
        self.narrowed_from = narrowed_from or {}
        """The earlier dtype of each tensor that the source has cast to a narrower one."""
        self._tied = {name: names for names in self.ties for name in names}

    def names_of(self, name: str) -> tuple[str, ...]:
        """Return all the names of the weight that has this one."""
        return self._tied.get(name, (name,))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the names, on which the numbers depend."""
        return hashlib.sha256(repr(list(self)).encode()).hexdigest()[:12]

    @cached_property
    def numbers(self) -> dict[str, int]:
        """Each tensor's position, by which ranks refer to it in their reports."""
        return {name: number for number, name in enumerate(self)}


class Source(ABC):
    """Where tensors come from: the ranks of this job, a publisher, or files."""

    catalog: Catalog
    changes: Collection[str] = ()
    """A line for each tensor that a conversion has changed, as far as this rank knows."""

    buffers: Collection[str] = ()
    """The tensors that are known to be a module's buffers."""
    blocks: dict[str, Shape]
    """The block of each quantised tensor for which the source states one."""

    def paths(self, names: Iterable[str]) -> dict[str, tuple[str | int, ...]]:
        """Return the keys under which each name was nested. All ranks call this."""
        return {name: (name,) for name in names}

    def scale_of(self, name: str) -> str | None:
        """Name the block scales that the source can apply to a quantised tensor, if it has any."""
        return None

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
    shares_from = 0
    """The bytes that ranks of a host must have in common for it to pay that one reads them."""

    @property
    def numbers(self) -> Mapping[str, int]:
        """The number by which its reader knows each tensor."""
        return self.catalog.numbers

    @abstractmethod
    def read_bytes(self, memory_limit: int | None) -> int:
        """Return the most bytes that one read may have."""


class Checkpoint(PassiveSource):
    """A source in files. Each format is a subclass, in a file of `checkpoints/`."""

    path: Path
    shares_from = 2**18

    @abstractmethod
    def locate(self, name: str, rank: int, shard: int) -> "InFile | Tensor":
        """Say where one shard of a tensor's layout is stored, or return a constant one."""

    def read_bytes(self, memory_limit: int | None) -> int:
        return _READ_BYTES  # its reader keeps to the limit by itself

    def reader(self, memory_limit: int | None) -> "FileReader":
        from ..executor.readers.files import FileReader  # loads torch

        names, most = list(self.catalog), min(STAGED_BYTES, (memory_limit or 2**62) // 2)
        return FileReader(lambda number, *shard: self.locate(names[number], *shard), most)
