"""What one rank holds of a layout, in words."""

import itertools

from ..ir.dtypes import DTYPES
from ..ir.geometry.index_sets import StridedRange, interval, packed
from ..ir.geometry.shard_table import ShardTable
from ..ir.layout.layout import BoxLayout, Layout, shard_table
from .units import counted, printable, shape_text, size


def whole_shards(layout: Layout) -> ShardTable:
    """Return a table with a row for each local tensor, even where boxes overlap."""
    table = shard_table(layout)
    if table.cells is None or not isinstance(layout, BoxLayout):
        return table
    held = [(rank, box) for rank, boxes in layout.boxes.items() for box in boxes]
    regions = [tuple(packed(interval(*ends)) for ends in zip(*box, strict=True)) for _, box in held]
    ranks = [rank for rank, _ in held]
    return ShardTable.of_regions(len(layout.shape), ranks, regions, [True] * len(held))


def holding(layout: Layout, rank: int, dtype: str | None) -> str:
    """Say each shard's shape and indices, and the size of them all."""
    table = whole_shards(layout)
    rows = table.live[table.rank[table.live] == rank].tolist()
    if not rows:
        return "nothing"
    shards = []
    for row in rows:
        along = (" & ".join(_run(one.whole) for one in own) for own in table.region(row))
        shards.append(f"{shape_text(table.shape(row))} at [{', '.join(along)}]")
    elements = int(table.size[rows].sum())
    amount = size(elements * DTYPES[dtype].size) if dtype else counted(elements, "element")
    summands = f" of summands of a {table.op}" if table.op else ""
    return f"{amount}{summands}: {'; '.join(shards)}"


def _run(run: StridedRange) -> str:
    first, second, third, last = (
        f"{run.start + n * run.stride}:{run.start + n * run.stride + run.length}"
        for n in (0, 1, 2, run.blocks - 1)
    )
    if run.blocks > 3:
        return f"{first} & {second} .. {last}"
    return " & ".join([first, second, third][: run.blocks])


def places_on(layout: Layout) -> dict[int, str]:
    """Say where each rank is on a mesh with named axes, as in ' (dp=1, tp=0)'."""
    mesh = layout.mesh
    if not mesh or not mesh.names:
        return {}
    axes = zip(map(printable, mesh.names), mesh.shape, strict=True)
    places = itertools.product(*([f"{name}={at}" for at in range(size)] for name, size in axes))
    return {rank: f" ({', '.join(own)})" for rank, own in zip(mesh.ranks, places, strict=True)}
