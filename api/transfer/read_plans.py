"""Plans and lowers one rank's reads, once for all the tensors that are alike."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache

from ..executor.lowering.reads import Pieces, Read, emit_reads, pieces_of
from ..ir.dtypes import DTYPES
from ..ir.errors import ShardplanError
from ..ir.geometry.columns import ints, largest, total
from ..ir.layout.cells import Box
from ..ir.layout.layout import Layout, shard_table
from ..planner import plan_reads

# On gloo, reads of half this size are a tenth slower, and larger ones gain nothing.
_READ_BYTES = 2**24
_WIDEST_ELEMENT = 16
_MOST_ROTATIONS = 8


def check_limit(memory_limit: int | None) -> None:
    if memory_limit is not None and memory_limit < 2 * _WIDEST_ELEMENT:
        raise ShardplanError("The memory limit leaves no room to read; raise it to a few MiB.")


def read_bytes(memory_limit: int | None) -> int:
    """Return the most bytes of one read, of which two are staged at a time."""
    check_limit(memory_limit)
    return _READ_BYTES if memory_limit is None else min(memory_limit // 2, _READ_BYTES)


def lower_reads(
    sources: Sequence[tuple[Layout, str]],
    wanted: Mapping[int, Sequence[Box]],
    most_bytes: int,
    packs_below: int,
    turn: int = 0,
) -> list[Read]:
    """Return the reads that fill the boxes of some tensors, by their places in `sources`.

    Tensors take turns over a source's replicas, from `turn` on.
    """
    alike = defaultdict(list)
    for number, boxes in wanted.items():
        alike[sources[number], tuple(boxes)].append(number)
    reads: list[Read] = []
    for ((source, dtype), boxes), numbers in alike.items():
        table = shard_table(source)
        replicas = largest(total(table.region_id, 1, len(table.rank)))
        rotations = min(replicas, len(numbers), _MOST_ROTATIONS)
        for first in range(rotations):
            pieces = _pieces(source, boxes, dtype, turn % replicas)
            own = ints(sorted(numbers)[first::rotations])
            reads += emit_reads(pieces, own, DTYPES[dtype], most_bytes, packs_below)
            turn += replicas > 1
    return reads


@lru_cache(maxsize=64)
def _pieces(source: Layout, boxes: tuple[Box, ...], dtype: str, rotation: int) -> Pieces:
    """Plan one tensor for a reader that is no rank of the source."""
    reader = shard_table(source).rank_bound
    target = Layout.from_boxes(source.shape, {reader: boxes}, strict=False)
    return pieces_of(plan_reads(source, target, dtype, rotation), reader)
