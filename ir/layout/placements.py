"""Placements, which say how one mesh axis distributes a tensor. `str` gives their notation."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ..errors import ShardplanError
from ..geometry.columns import Ints, ints
from ..geometry.index_sets import StridedRange, interval, strided

PARTIAL_OPS = ("sum", "avg", "max", "min", "product")


def _listed(numbers: tuple[int, ...]) -> str:
    return f"[{','.join(map(str, numbers))}]"


@dataclass(frozen=True)
class Replicate:
    def __str__(self) -> str:
        return "R"


@dataclass(frozen=True)
class Partial:
    """Each rank holds a summand, and `op` over all of them gives the value."""

    op: str = "sum"
    weights: tuple[int, ...] | None = None

    def __str__(self) -> str:
        weights = "" if self.weights is None else f",weights={_listed(self.weights)}"
        return f"P({self.op}{weights})"


@dataclass(frozen=True)
class Split(ABC):
    """A placement that divides the indices of one dim among the ranks of an axis."""

    dim: int

    @abstractmethod
    def partition(self, extent: int, ranks: int) -> list[list[StridedRange]]:
        """Return, for each of `ranks` ranks, the indices in `range(extent)` that it gets."""


@dataclass(frozen=True)
class Contiguous(Split):
    """A split that gives each rank one interval, in the order of the ranks."""

    @abstractmethod
    def lengths(self, extents: Ints, ranks: int) -> Ints:
        """Return the length of each rank's interval, as an array indexed by (extent, rank)."""

    def partition(self, extent: int, ranks: int) -> list[list[StridedRange]]:
        stops = self.lengths(ints([extent]), ranks).cumsum().tolist()
        return [interval(*ends) for ends in pairwise([0, *stops])]


def _chunk(extent: int, parts: int, index: int) -> tuple[int, int]:
    size = -(-extent // parts)
    return min(index * size, extent), min((index + 1) * size, extent)


@dataclass(frozen=True)
class Shard(Contiguous):
    """Splits a dim as `torch.chunk` does, or into the given `sizes`."""

    sizes: tuple[int, ...] | None = None

    def lengths(self, extents: Ints, ranks: int) -> Ints:
        if self.sizes is None:
            whole = extents[:, None]
            size = (whole + (ranks - 1)) // ranks
            edges = np.minimum(size * np.arange(ranks + 1), whole)
            return ints(edges[:, 1:] - edges[:, :-1])
        for extent in set(extents.tolist()):
            if sum(self.sizes) != extent:
                raise ShardplanError(
                    f"The sizes in {self} add up to {sum(self.sizes)}, but there are {extent} "
                    f"indices of dim {self.dim} to split; make them add up to {extent}."
                )
        return ints([self.sizes] * len(extents))

    def __str__(self) -> str:
        sizes = "" if self.sizes is None else f",sizes={_listed(self.sizes)}"
        return f"S({self.dim}{sizes})"


@dataclass(frozen=True)
class Strided(Split):
    """Chunks a dim into `factor` pieces, then chunks each piece, as _StridedShard does."""

    factor: int

    def partition(self, extent: int, ranks: int) -> list[list[StridedRange]]:
        piece = max(1, -(-extent // self.factor))
        full_pieces, rest = divmod(extent, piece)
        shares = []
        for index in range(ranks):
            start, stop = _chunk(piece, ranks, index)
            last = (full_pieces * piece + edge for edge in _chunk(rest, ranks, index))
            shares.append(strided(start, stop - start, full_pieces, piece) + interval(*last))
        return shares

    def __str__(self) -> str:
        return f"_S({self.dim},{self.factor})"


@dataclass(frozen=True)
class Balanced(Contiguous):
    """Splits a dim into intervals whose sizes differ by at most one."""

    def lengths(self, extents: Ints, ranks: int) -> Ints:
        size, larger = np.divmod(extents[:, None], ranks)
        return ints(size + (np.arange(ranks) < larger))

    def __str__(self) -> str:
        return f"B({self.dim})"


@dataclass(frozen=True)
class Cyclic(Split):
    """Deals blocks of `block` indices to the ranks in turn."""

    block: int = 1

    def partition(self, extent: int, ranks: int) -> list[list[StridedRange]]:
        period = self.block * ranks
        turns = extent // period
        shares = []
        for start in range(0, period, self.block):
            last = turns * period + start
            shares.append(
                strided(start, self.block, turns, period)
                + interval(last, min(last + self.block, extent))
            )
        return shares

    def __str__(self) -> str:
        return f"C({self.dim},{self.block})"


@dataclass(frozen=True)
class Zigzag(Split):
    """Cuts a dim into 2n balanced pieces. Rank i gets the i-th from each end."""

    def partition(self, extent: int, ranks: int) -> list[list[StridedRange]]:
        pieces = Balanced(self.dim).partition(extent, 2 * ranks)
        return [pieces[index] + pieces[-1 - index] for index in range(ranks)]

    def __str__(self) -> str:
        return f"Z({self.dim})"


Placement = Replicate | Partial | Split
Nesting = tuple[tuple[int, ...], ...]
"""For each tensor dim, the mesh axes that split it, outermost first."""
