"""What one mesh axis does to a tensor. `str` of a placement is its notation."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from ..errors import ShardplanError
from ..geometry.index_sets import StridedRange, even_share, interval, strided

PARTIAL_OPS = ("sum", "avg", "max", "min", "product")


def _listed(numbers: tuple[int, ...]) -> str:
    return f"[{','.join(map(str, numbers))}]"


@dataclass(frozen=True)
class Replicate:
    def __str__(self) -> str:
        return "R"


@dataclass(frozen=True)
class Partial:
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
        """Return the positions in `range(extent)` that each of `ranks` coordinates gets."""


def _chunk(extent: int, parts: int, index: int) -> tuple[int, int]:
    size = -(-extent // parts)
    return min(index * size, extent), min((index + 1) * size, extent)


@dataclass(frozen=True)
class Shard(Split):
    sizes: tuple[int, ...] | None = None

    def partition(self, extent: int, ranks: int) -> list[list[StridedRange]]:
        if self.sizes is None:
            return [interval(*_chunk(extent, ranks, index)) for index in range(ranks)]
        if sum(self.sizes) != extent:
            raise ShardplanError(
                f"The sizes in {self} add up to {sum(self.sizes)}, but there are {extent} indices "
                f"of dim {self.dim} to split; make them add up to {extent}."
            )
        shares, start = [], 0
        for size in self.sizes:
            shares.append(interval(start, start + size))
            start += size
        return shares

    def __str__(self) -> str:
        sizes = "" if self.sizes is None else f",sizes={_listed(self.sizes)}"
        return f"S({self.dim}{sizes})"


@dataclass(frozen=True)
class Strided(Split):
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
class Balanced(Split):
    def partition(self, extent: int, ranks: int) -> list[list[StridedRange]]:
        return [interval(*even_share(extent, ranks, index)) for index in range(ranks)]

    def __str__(self) -> str:
        return f"B({self.dim})"


@dataclass(frozen=True)
class Cyclic(Split):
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
    def partition(self, extent: int, ranks: int) -> list[list[StridedRange]]:
        pieces = Balanced(self.dim).partition(extent, 2 * ranks)
        return [pieces[index] + pieces[-1 - index] for index in range(ranks)]

    def __str__(self) -> str:
        return f"Z({self.dim})"


Placement = Replicate | Partial | Split
