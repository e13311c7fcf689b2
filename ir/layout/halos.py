"""Reads the arguments of `Layout.with_halo`, and widens shards by their ghost cells."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import ShardplanError, brief, whole_number, whole_numbers
from ..geometry.grids import Runs
from ..limits import MAX_RUNS, at_most

Width = int | Iterable[int | Sequence[int]]
Periodic = bool | Iterable[bool | int]


class Halo(NamedTuple):
    """The ghost cells along one dim: how many lie before a shard, and how many after it."""

    before: int
    after: int
    periodic: bool

    def runs(self, start: int, stop: int, extent: int) -> Runs:
        """Return the intervals that a shard from `start` to `stop` stores with its ghost cells."""
        if start == stop:
            return []
        low, high = start - self.before, stop + self.after
        if not self.periodic:
            return [(max(low, 0), min(high, extent))]
        at_most((high - low) // extent, MAX_RUNS, "The number of periods", "use a narrower halo")
        periods = range(low // extent * extent, high, extent)
        return [(max(low - origin, 0), min(high - origin, extent)) for origin in periods]

    def interior(self, runs: Runs) -> slice:
        """Return where a shard that has these runs lies among its ghost cells."""
        if not (length := sum(stop - start for start, stop in runs)):
            return slice(0, 0)
        first = self.before if self.periodic else min(self.before, runs[0][0])
        return slice(first, first + length)


def read_halos(width: object, periodic: object, ndim: int) -> tuple[Halo, ...]:
    """Validate a caller's widths and flags, and return a Halo for each dim."""
    halos = []
    for cells, wraps in zip(
        _by_dim(width, "width", ndim), _by_dim(periodic, "periodic", ndim), strict=True
    ):
        if _is_listed(cells):
            sides = whole_numbers(cells, "The halo's width")
        else:
            sides = (whole_number(cells, "The halo's width"),) * 2
        if len(sides) != 2:
            raise ShardplanError(
                f"The halo's width {brief(cells)} is not a pair; "
                "give each dim a number, or (before, after)."
            )
        if not isinstance(wraps, int | np.integer | np.bool_) or wraps not in (0, 1):
            raise ShardplanError(f"periodic has {brief(wraps)}; give True or False.")
        halos.append(Halo(sides[0], sides[1], bool(wraps)))
    return tuple(halos)


def _is_listed(value: object) -> bool:
    return isinstance(value, list | tuple) or bool(getattr(value, "ndim", 0))


def _by_dim(value: Any, name: str, ndim: int) -> list[Any]:
    entries = list(value) if _is_listed(value) else [value] * ndim
    if len(entries) != ndim:
        raise ShardplanError(
            f"{name} is {brief(value)}, but the tensor has {ndim} dims; "
            "give one value for all, or one for each."
        )
    return entries
