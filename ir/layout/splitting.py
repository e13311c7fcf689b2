"""Cuts a region into even shares along one dim, for the owner and relay layouts."""

from collections.abc import Iterable, Sequence

from ..errors import ShardplanError
from ..geometry.index_sets import even_share, interval, packed, select, size_of
from ..geometry.shard_table import Region

PerRegion = int | tuple[int, ...]
"""A number for each region of a layout, or a single number that applies to all regions."""


def compacted(numbers: Iterable[int]) -> PerRegion:
    """Return the numbers as a tuple, or as a single number if all are equal."""
    listed = tuple(numbers)
    return listed[0] if len(set(listed)) == 1 else listed


def expanded(numbers: PerRegion, regions: int, what: str) -> Sequence[int]:
    """Undo `compacted`: return a number for each region. `what` names the numbers in errors."""
    if isinstance(numbers, int):
        return [numbers] * regions
    if len(numbers) != regions:
        raise ShardplanError(
            f"A layout lists {len(numbers)} {what} for {regions} regions; plan the move again."
        )
    return numbers


def shares_of(region: Region, parts: int, dim: int) -> list[Region]:
    """Cut a region along `dim` into at most `parts` shares, none of them empty."""
    if parts == 1 or not region:
        return [region]
    if dim >= len(region):
        raise ShardplanError(
            f"A layout splits dim {dim} of {len(region)} dims; plan the move again."
        )
    extent, shares = size_of(region[dim]), []
    for index in range(min(parts, extent)):
        share = select(region[dim], interval(*even_share(extent, parts, index)))
        shares.append((*region[:dim], packed(run.whole for run in share), *region[dim + 1 :]))
    return shares
