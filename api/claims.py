"""Each rank says where its own shards of a tensor lie. Together, those claims make a layout."""

import bisect
import itertools
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .agreement import agreed
from .executor.arguments import listed
from .ir.errors import ShardplanError, about, brief
from .ir.geometry.index_sets import IndexSet
from .ir.layout.boxes import read_corners
from .ir.layout.layout import Layout, Shape, nesting_of, placements_of, shard_table, spell
from .ir.layout.mesh import Mesh
from .ir.layout.placements import Replicate
from .ir.limits import MAX_RUNS, at_most
from .ir.serialize import layout_from_data, layout_to_data

Claim = dict[str, Any]
"""JSON: a whole layout, a rank's own boxes, or its part of a slab."""


class Part(NamedTuple):
    """A box of the layout, as a view of one of a rank's shards."""

    shard: int
    slices: tuple[slice, ...]


class Joined(NamedTuple):
    """`parts` is None where each rank's shards are the layout's own."""

    layout: Layout
    parts: dict[int, list[Part]] | None = None


def claim_of(where: Any, local: Any, rank: int) -> Claim:
    """From a Layout, nvmath's Slab, or one or more boxes. `local` may be None."""
    if isinstance(where, Layout):
        return {"layout": layout_to_data(where), "shape": where.shape}
    nvmath = sys.modules.get("nvmath.distributed.distribution")
    if nvmath and isinstance(where, nvmath.Slab):
        shapes = [list(getattr(shard, "shape", ())) for shard in listed(local)]
        if any(len(shape) <= where.partition_dim for shape in shapes):
            raise ShardplanError(
                f"The slab splits dim {where.partition_dim}, which shape {tuple(shapes[0])} lacks; "
                "name another."
            )
        return {"slab": where.partition_dim, "ndim": where.ndim, "shapes": shapes}
    if isinstance(where, str | Mapping):
        raise ShardplanError(f"{brief(where)} is no Layout, box or Slab; build one with Layout().")
    return {"boxes": read_corners(rank, _as_boxes(where))}


def _as_boxes(where: Any) -> Any:
    """One box may stand alone. It is a pair of corners, which hold numbers."""
    where = list(where) if isinstance(where, Iterator) else where
    try:
        lower, _ = where
        return [where] if all(np.ndim(index) == 0 for index in lower) else where
    except (TypeError, ValueError):
        return [] if where is None else where


def join(
    source: Mapping[int, Claim],
    target: Mapping[int, Claim],
    ranks: int,
    shape: Shape | None = None,
) -> tuple[Joined, Joined]:
    """Both sides of one tensor, from the claims of some of a group's `ranks`."""
    sides = {"source": source, "target": target}
    for side, claims in sides.items():
        kinds = {rank: {f"kind of {side}": next(iter(own))} for rank, own in claims.items()}
        agreed(kinds, f"kind of {side}")
    if shape is None:
        shape = _shape_of_both(source, target)
    joined = []
    for side, claims in sides.items():
        with about(f"In the {side}"):
            joined.append(_join(claims, shape, ranks, is_target=side == "target"))
    return joined[0], joined[1]


def _shape_of_both(source: Mapping[int, Claim], target: Mapping[int, Claim]) -> Shape:
    """Boxes only say how large a tensor is at least, so the other side may say more."""
    shapes = [(_shape_in(claims), claims) for claims in (source, target)]
    known = [shape for shape, _ in shapes if shape is not None]
    exact = [
        s for s, claims in shapes if s is not None and "boxes" not in next(iter(claims.values()))
    ]
    if not known:
        raise ShardplanError("No rank's claim gives the shape of the whole tensor; pass shape=.")
    if len(set(exact)) > 1 or len(set(map(len, known))) > 1:
        raise ShardplanError(
            f"The source has shape {known[0]} and the target {known[1]}, but a redistribution "
            "keeps the shape; give both the shape of the whole tensor."
        )
    return exact[0] if exact else tuple(map(max, zip(*known, strict=True)))


def _shape_in(claims: Mapping[int, Claim]) -> Shape | None:
    """The whole tensor's shape: as layouts state it, or as boxes or slabs span it."""
    if (stated := agreed(claims, "shape")) is not None:
        return tuple(stated)
    if (dim := agreed(claims, "slab")) is not None:
        shapes = {
            rank: shape for rank, claim in claims.items() for shape in claim.get("shapes", ())
        }
        if not shapes:
            return None
        field = f"shape outside dim {dim}"
        rest = agreed({r: {field: s[:dim] + s[dim + 1 :]} for r, s in shapes.items()}, field)
        return (*rest[:dim], sum(shape[dim] for shape in shapes.values()), *rest[dim:])
    boxes = {rank: claim["boxes"] for rank, claim in claims.items() if claim["boxes"]}
    agreed({r: {"number of dims": len(own[0][1])} for r, own in boxes.items()}, "number of dims")
    every = [box for own in boxes.values() for box in own]
    filled = [box for box in every if not _is_empty(box)] or every
    return tuple(map(max, zip(*(upper for _, upper in filled), strict=False))) if every else None


def _is_empty(box: Any) -> bool:
    return any(low == high for low, high in zip(*box, strict=False))


def _within(box: Any, shape: Shape) -> Any:
    """Ceiling division leaves empty boxes past the end of a tensor."""
    if not _is_empty(box) or {len(corner) for corner in box} != {len(shape)}:
        return box
    moved = [low == high for low, high in zip(*box, strict=True)]
    return [
        [min(n, end) if m else n for n, end, m in zip(c, shape, moved, strict=True)] for c in box
    ]


def _join(claims: Mapping[int, Claim], shape: Shape, ranks: int, *, is_target: bool) -> Joined:
    """A source may lack replicas that its layout lists. A target may not: they would go stale."""
    if (dim := agreed(claims, "slab")) is not None:
        if agreed(claims, "ndim") not in (None, len(shape)):
            raise ShardplanError(f"The slab's ndim does not fit shape {shape}; leave it out.")
        whole = Layout(shape, Mesh([ranks]), f"B({dim})")
        for rank, claim in claims.items():
            if claim["shapes"] not in ([], [list(due := whole.local_shape(rank) or ())]):
                raise ShardplanError(
                    f"Rank {rank} holds shape {tuple(claim['shapes'][0])}, but a slab of {shape} "
                    f"gives it {due}; split as evenly as can be, or give boxes."
                )
        return _union({whole: set(claims)}, is_target)
    if any("boxes" in claim for claim in claims.values()):
        boxes = {rank: [_within(box, shape) for box in c["boxes"]] for rank, c in claims.items()}
        return Joined(Layout.from_boxes(shape, boxes))
    built: dict[int, Layout] = {}
    claimants: dict[Layout, set[int]] = {}
    for rank, claim in claims.items():
        if id(claim) not in built:
            built[id(claim)] = _without_names(layout_from_data(claim["layout"]))
        claimants.setdefault(built[id(claim)], set()).add(rank)
    if (stated := agreed(claims, "shape")) != list(shape):
        raise ShardplanError(f"The layout has shape {tuple(stated)}, not {shape}; mend one.")
    return _union(claimants, is_target)


def _without_names(layout: Layout) -> Layout:
    mesh = layout.mesh
    if mesh is None or mesh.names is None:
        return layout
    return Layout(layout.shape, Mesh(mesh.shape, ranks=mesh.ranks), str(layout))


def _union(claimants: Mapping[Layout, set[int]], is_target: bool) -> Joined:
    first = next(iter(claimants))
    if not math.prod(first.shape):
        return Joined(first, {})
    # A rank outside a layout only tells of it.
    holders = {layout: own & set(layout.ranks) for layout, own in claimants.items()}
    holders = {layout: own for layout, own in holders.items() if own} or {first: set()}
    absent = {layout: sorted(_live_ranks(layout) - own) for layout, own in holders.items()}
    if not any(absent.values()) and (stacked := _stacked(list(holders))):
        return Joined(stacked)
    for layout, missing in absent.items():
        pending = shard_table(layout).op
        if missing and (is_target or pending or not holders[layout]):
            raise ShardplanError(
                f"Rank {missing[0]} does not pass its shard of {layout!r}; pass it there, in that "
                "layout, or give a layout without that rank."
            )
        if pending:
            raise ShardplanError(
                f"It is pending, as {layout!r}, but other ranks lay it out otherwise; "
                "give every submesh the same shape and placements."
            )
    return _in_boxes(first.shape, holders)


def _live_ranks(layout: Layout) -> set[int]:
    table = shard_table(layout)
    return set(table.rank[table.live].tolist())


def _stacked(layouts: Sequence[Layout]) -> Layout | None:
    """Alike layouts on separate submeshes are one layout, replicated along a further axis."""
    first, ranks = layouts[0], [rank for layout in layouts for rank in layout.ranks]
    if len(layouts) == 1:
        return first
    forms = {(layout.mesh and layout.mesh.shape, str(layout)) for layout in layouts}
    if first.mesh is None or len(forms) > 1 or len(set(ranks)) < len(ranks):
        return None
    mesh = Mesh((len(layouts), *first.mesh.shape), ranks=ranks)
    nesting = tuple(tuple(axis + 1 for axis in axes) for axes in nesting_of(first))
    return Layout(first.shape, mesh, spell((Replicate(), *placements_of(first)), nesting, mesh))


def _in_boxes(shape: Shape, holders: Mapping[Layout, set[int]]) -> Joined:
    """Boxes must be identical or apart, so those of several layouts are cut at all their edges."""
    edges = [
        sorted(
            {
                edge
                for layout in holders
                for indices in shard_table(layout).partitions[dim].sets
                for start, stop, _ in _stretches(indices, [])
                for edge in (start, stop)
            }
        )
        if len(holders) > 1
        else []
        for dim in range(len(shape))
    ]
    boxes: dict[int, list[Any]] = {}
    parts: dict[int, list[Part]] = {}
    count = 0
    for layout, ranks in holders.items():
        table = shard_table(layout)
        for rank in ranks:
            for shard, row in enumerate(table.rows_of(rank)):
                dims = [list(found) for found in map(_stretches, table.region(row), edges)]
                count += math.prod(map(len, dims))
                at_most(count, MAX_RUNS, "The number of boxes", "use one layout on all ranks")
                for box in itertools.product(*dims):
                    corners = [[stretch[end] for stretch in box] for end in (0, 1)]
                    slices = tuple(slice(at, at + stop - start) for start, stop, at in box)
                    boxes.setdefault(rank, []).append(corners)
                    parts.setdefault(rank, []).append(Part(shard, slices))
    if not boxes:
        raise ShardplanError("No rank holds any of it; pass its shards on the ranks of its layout.")
    return Joined(Layout.from_boxes(shape, boxes), parts)


def _stretches(indices: IndexSet, edges: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """The start and stop of each unbroken stretch between edges, and where its shard keeps it."""
    for whole, local in indices:
        at_most(whole.blocks, MAX_RUNS, "The number of boxes", "use one layout on all ranks")
        for block in range(whole.blocks):
            start, at = whole.start + block * whole.stride, local.start + block * local.stride
            stop = start + whole.length
            inside = edges[bisect.bisect_right(edges, start) : bisect.bisect_left(edges, stop)]
            for low, high in itertools.pairwise([start, *inside, stop]):
                yield low, high, at + low - start
