"""Finds the inputs that are the interior of an output, as in a halo exchange."""

from collections.abc import Iterator, Sequence

from ...ir.dtypes import DTYPES
from ...ir.geometry.shard_table import ShardTable
from ...ir.layout.layout import BoxLayout, shard_table
from ..arrays.library import Metadata
from ..lowering.program import View, whole_view
from .executable import Executable


def find_interiors(
    executable: Executable, rank: int, described: Sequence[Metadata], addresses: Sequence[int]
) -> Iterator[tuple[int, View]]:
    """Yield each input whose elements all lie where a box of the target puts those very elements.

    A run would write there only what is there already. Arrays are numbered from the inputs on.
    """
    first_input, first_output = 0, len(executable.shards(rank).inputs)
    for tensor, shards in zip(executable.tensors, executable.shards_by_tensor(rank), strict=True):
        table, target = shard_table(tensor.source.layout), tensor.target.layout
        keeps_values = tensor.source.dtype == tensor.target.dtype and _holds_plain_values(table)
        if keeps_values and isinstance(target, BoxLayout) and not executable.is_adjoint:
            width = DTYPES[tensor.source.dtype].size
            for number, row in enumerate(table.rows_of(rank), first_input):
                if (corner := _corner(table, row)) is None:
                    continue
                shape, strides = tuple(described[number][0]), described[number][1]
                for output, (lower, upper) in enumerate(target.local_boxes(rank), first_output):
                    offsets = [at - low for at, low in zip(corner, lower, strict=True)]
                    ends = zip(corner, shape, upper, strict=True)
                    if min(offsets, default=0) < 0 or any(at + n > high for at, n, high in ends):
                        continue
                    whole = whole_view(output, *described[output][:2])
                    view = whole.part(offsets, shape)
                    steps = zip(shape, strides, view.strides, strict=True)
                    skipped = (view.offset - whole.offset) * width
                    if addresses[number] == addresses[output] + skipped and all(
                        n == 1 or own == theirs for n, own, theirs in steps
                    ):
                        yield number, view
                        break
        first_input += len(shards.inputs)
        first_output += len(shards.outputs)


def _holds_plain_values(table: ShardTable) -> bool:
    return table.op is None and bool((table.summand == 0).all())


def _corner(table: ShardTable, row: int) -> list[int] | None:
    """Return the lower corner of a shard, or None if it is empty or no box."""
    region = table.region(row)
    if any(len(indices) != 1 or indices[0].whole.blocks > 1 for indices in region):
        return None
    return [indices[0].whole.start for indices in region]
