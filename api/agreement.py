"""Ranks tell each other of their local tensors, and all reach the same layout or the same error."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from .autograd import never_compiled
from .executor.execute import resolve_group, share
from .executor.tensors import accept_input
from .ir.errors import ShardplanError, brief, on_rank, whole_numbers
from .ir.layout import Layout, nesting_of, placements_of, spell, tiling_of
from .ir.mesh import Mesh
from .ir.notation import parse
from .ir.placements import Pending, Shard, Split

Report = dict[str, Any]


def member_of(group: Any) -> dist.ProcessGroup:
    resolved = resolve_group(group)
    if resolved is None:
        raise ShardplanError(
            f"Rank {dist.get_rank()} is not in the group; call only on its members."
        )
    return resolved


def compare_notes(
    describe: Callable[[], Report], ranks: Sequence[int], group: dist.ProcessGroup
) -> dict[int, Report]:
    """Every rank's report. If one rank cannot make its own, all raise its error."""
    try:
        report = describe()
    except ShardplanError as fault:
        report = {"fault": str(fault)}
    reports = dict(zip(ranks, share(report, ranks, group), strict=True))
    for rank, one in reports.items():
        if "fault" in one:
            raise on_rank(rank, one["fault"])
    return reports


def agreed(reports: Mapping[int, Report], field: str) -> Any:
    """The one value that ranks report for a field, or None if none does."""
    sides: dict[str, list[int]] = {}
    for rank, report in reports.items():
        if report.get(field) is not None:
            sides.setdefault(brief(report[field]) + "\0" + repr(report[field]), []).append(rank)
    if len(sides) > 1:
        told = (
            f"{value.partition(chr(0))[0]} on rank{'s' * (len(ranks) > 1)} {brief(ranks)[1:-1]}"
            for value, ranks in list(sides.items())[:4]
        )
        raise ShardplanError(
            f"Ranks disagree on the {field}: {' but '.join(told)}; make it the same."
        )
    return reports[next(iter(sides.values()))[0]][field] if sides else None


def traits(local: Any, what: str) -> Report:
    """What must agree among the shards of one tensor, with the shapes of this rank's."""
    shards = list(local) if isinstance(local, list | tuple) else [] if local is None else [local]
    for shard in shards:
        accept_input(shard, what)
    report: Report = {"shapes": [list(shard.shape) for shard in shards]}
    for field, values in {
        "dtype": {str(shard.dtype).removeprefix("torch.") for shard in shards},
        "device type": {shard.device.type for shard in shards},
        "requires_grad": {shard.requires_grad for shard in shards},
    }.items():
        if len(values) > 1:
            raise ShardplanError(f"{what} has shards that differ in {field}; make it the same.")
        report[field] = next(iter(values), None)
    return report


@never_compiled
def layout_from_local(
    local: torch.Tensor | list[torch.Tensor] | None,
    placements: str | Iterable[Any] | None = None,
    mesh: Mesh | None = None,
    *,
    offsets: Any = None,
    shape: Iterable[int] | None = None,
    group: dist.ProcessGroup | None = None,
) -> Layout:
    """The layout that the ranks' local tensors make up. Every rank of `group` calls this.

    Give either `placements` on `mesh` (by default the whole group in a row), where each S takes
    the sizes that ranks hold, or `offsets`: the lower corner of `local`, or one for each shard in
    a list. A rank that holds nothing passes None. `shape` defaults to what the shards span.
    """
    members = member_of(group)
    grid = Mesh((members.size(),)) if mesh is None else mesh

    def describe() -> Report:
        what = f"Rank {members.rank()}'s tensor"
        report = traits(local, what)
        report["shape"] = None if shape is None else whole_numbers(shape, "The shape")
        if placements is not None and offsets is None:
            if not isinstance(grid, Mesh):
                raise ShardplanError(f"The mesh {brief(mesh)} is no Mesh; build one with Mesh().")
            text = ",".join(f"{p}{'' if n is None else [n]}" for p, n in parse(placements))
            return report | {
                "placements": text,
                "mesh": [grid.shape, grid.ranks],
                "form": "placements",
            }
        if placements is not None or (offsets is None and report["shapes"]):
            raise ShardplanError(f"{what} needs either placements or offsets; give just one.")
        corners = [offsets] if isinstance(local, torch.Tensor) else list(offsets or ())
        report["corners"] = [whole_numbers(corner, "The offset") for corner in corners]
        if list(map(len, corners)) != list(map(len, report["shapes"])):
            raise ShardplanError(
                f"{what} has shapes {report['shapes']} but offsets {brief(offsets)}; "
                "give each shard one index for each dim."
            )
        return report | {"form": "offsets"}

    reports = compare_notes(describe, range(members.size()), members)
    for field in ("form", "dtype", "device type", "requires_grad", "placements", "mesh"):
        agreed(reports, field)
    stated, shapes = agreed(reports, "shape"), {r: one["shapes"] for r, one in reports.items()}
    agreed(
        {r: {"number of dims": len(own[0])} for r, own in shapes.items() if own}, "number of dims"
    )
    if placements is None:
        return _in_boxes(stated, {r: one["corners"] for r, one in reports.items()}, shapes)
    for rank in sorted({*grid.ranks, *shapes}):
        if len(shapes.get(rank, ())) != (rank in grid.ranks):
            raise ShardplanError(
                f"Rank {rank} passes {len(shapes.get(rank, ()))} tensors for {grid}; "
                "pass one on each rank of the mesh, and None elsewhere."
            )
    return layout_of_shapes(
        grid, reports[0]["placements"], [shapes[r][0] for r in grid.ranks], stated
    )


def _in_boxes(shape: Any, corners: Mapping[int, Any], shapes: Mapping[int, Any]) -> Layout:
    boxes = {
        rank: [
            (lower, np.add(lower, size).astype(int).tolist())
            for lower, size in zip(own, shapes[rank], strict=True)
        ]
        for rank, own in corners.items()
    }
    uppers = [upper for own in boxes.values() for _, upper in own]
    return Layout.from_boxes(map(max, zip(*uppers, strict=True)) if shape is None else shape, boxes)


def layout_of_shapes(
    mesh: Mesh, placements: Any, shapes: Sequence[Sequence[int]], shape: Sequence[int] | None
) -> Layout:
    """From each mesh rank's shape: by placements where they can say it, else as boxes."""
    ndim, written = len(shapes[0]), parse(placements)
    sizes = np.array(shapes, np.int64).reshape(*mesh.shape, ndim)
    if shape is None:
        shape = []
        for dim in range(ndim):
            splits = [isinstance(p, Split) and p.dim % ndim == dim for p, _ in written]
            along = sizes[
                tuple(
                    slice(None) if s else 0
                    for s in (splits + [False] * sizes.ndim)[: sizes.ndim - 1]
                )
            ]
            shape.append(int(along[..., dim].sum()))
    layout = Layout(shape, mesh, placements)
    if len(layout.shape) != ndim:
        raise ShardplanError(
            f"The shape {layout.shape} does not fit shards of {ndim} dims; mend it."
        )
    placed, nesting = list(placements_of(layout)), nesting_of(layout)

    def misfit(candidate: Layout) -> int | None:
        tiling = tiling_of(candidate)
        return next(
            (row for row, own in enumerate(shapes) if tiling.shape(row) != tuple(own)), None
        )

    if (row := misfit(layout)) is None:
        return layout
    if all(p == Shard(p.dim) for p in placed if isinstance(p, Split)):
        for dim, (axis, *inner) in ((d, axes) for d, axes in enumerate(nesting) if axes):
            line = np.moveaxis(sizes[..., dim], axis, 0).reshape(mesh.shape[axis], -1)[:, 0]
            if not inner and line.sum() == layout.shape[dim]:
                placed[axis] = Shard(dim, tuple(line.tolist()))
        layout = Layout(shape, mesh, spell(placed, nesting, mesh))
        if (row := misfit(layout)) is None:
            return layout
        if _is_ragged(layout, sizes):
            corners = np.zeros_like(sizes)
            for dim, axes in enumerate(nesting):
                front = range(len(axes))
                lines = np.moveaxis(sizes[..., dim], axes, front)
                flat = lines.reshape(math.prod(lines.shape[: len(axes)]), -1)
                starts = (flat.cumsum(axis=0) - flat).reshape(lines.shape)
                corners[..., dim] = np.moveaxis(starts, front, axes)
            rows = corners.reshape(len(shapes), 1, ndim).tolist()
            held = {rank: [own] for rank, own in zip(mesh.ranks, shapes, strict=True)}
            return _in_boxes(shape, dict(zip(mesh.ranks, rows, strict=True)), held)
    raise ShardplanError(
        f"Rank {mesh.ranks[row]} holds shape {tuple(shapes[row])}, but beside rank "
        f"{mesh.ranks[0]}'s {tuple(shapes[0])}, {brief(str(layout))} of {layout.shape} gives it "
        f"{tiling_of(layout).shape(row)}; make the shards tile the tensor."
    )


def _is_ragged(layout: Layout, sizes: Any) -> bool:
    """Whether several axes split the tensor, its values are final, and replicas look alike."""
    placed = placements_of(layout)
    alike = not any(
        np.ptp(sizes, axis=a).any() for a, p in enumerate(placed) if not isinstance(p, Split)
    )
    several = sum(isinstance(p, Split) for p in placed) > 1
    return several and alike and not any(isinstance(p, Pending) for p in placed)
