"""Layouts: a tensor's shape and the way it is laid over ranks."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, ClassVar, cast

import numpy as np

from ..dtypes import DType, Reduction, check_partial
from ..errors import ShardplanError, brief, whole_number, whole_numbers
from ..geometry.columns import Floats, Ints, firsts, key
from ..geometry.index_sets import runs_of, select
from ..geometry.shard_table import Intervals, Partition, ShardTable
from ..limits import MAX_DIMS, MAX_ELEMENTS, MAX_RUNS, at_most
from .boxes import read_boxes, table_of_boxes
from .cells import Box
from .distributions import read_distribution
from .mesh import Mesh
from .notation import Written, parse
from .pasted import Pasted, read_pasted
from .placements import Contiguous, Partial, Placement, Shard, Split, Strided
from .subarrays import local_slices, read_subarray, table_of_subarray

Shape = tuple[int, ...]
Nesting = tuple[tuple[int, ...], ...]
_WIDEST_NUMBER = 16


class Layout:
    """Which elements of a tensor each rank holds, and whether as reduced values or as summands.

    `placements` has one entry per mesh axis: text such as "S(0),R", or a sequence of placements.
    It may also be what torch, JAX or XLA prints; a `shape` or `mesh` of None is then read from it.
    One of nvmath's distributions arranges the mesh's ranks in its own grid.
    Layouts are immutable. Every other kind of layout is a subclass with its own shard table.
    """

    of: ClassVar[Callable[..., "Layout"]]
    """Reads the layout of a distributed tensor. The api attaches it, as it needs torch."""

    _mesh: Mesh | None = None
    _placements: tuple[Placement, ...] = ()
    _nesting: Nesting = ()
    _pasted = Pasted(None)

    def __init__(
        self, shape: Iterable[int] | str | None, mesh: Mesh | str | None, placements: Any
    ) -> None:
        if isinstance(mesh, Mesh) and (dealt := read_distribution(placements, len(mesh.ranks))):
            shape = _read_shape(Pasted(None).with_shape(shape).shape)
            mesh, placements = dealt.on(shape, mesh.ranks)
        pasted = read_pasted(placements).with_shape(shape)
        self._shape, mesh = _read_shape(pasted.shape), pasted.mesh_or(mesh)
        self._pasted = pasted.on(mesh)
        mesh, placements = self._pasted.in_our_notation(mesh, self._shape)
        written = _fitted(parse(placements), self._shape, mesh)
        self._place(mesh, *_nested(written, mesh, len(self._shape)))

    def _place(self, mesh: Mesh, placements: tuple[Placement, ...], nesting: Nesting) -> None:
        self._mesh, self._placements, self._nesting = mesh, placements, nesting
        self._identity: Hashable = (mesh, placements, nesting)
        self._table = _table_on_mesh(self._shape, mesh, placements, nesting)

    @staticmethod
    def from_boxes(
        shape: Iterable[int],
        boxes: Mapping[int, Iterable[Sequence[Sequence[int]]]],
        strict: bool = True,
    ) -> "Layout":
        """Build a layout from each rank's list of (lower, upper) corners; upper is exclusive.

        Unless `strict`, boxes may overlap or leave gaps. Such a layout can only be a target.
        """
        return BoxLayout(shape, boxes, strict)

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def mesh(self) -> Mesh | None:
        """The mesh, or None for a layout that is not given by placements."""
        return self._mesh

    @cached_property
    def ranks(self) -> tuple[int, ...]:
        """The ranks that hold a shard, even an empty one."""
        if self._mesh is not None:
            return self._mesh.ranks
        return tuple(dict.fromkeys(self._table.rank.tolist()))

    def local_shape(self, rank: int) -> Shape | list[Shape] | None:
        """Return the shape of a rank's shard: a list if it has several, None if it has none."""
        shapes = self._table.shapes_of(whole_number(rank, "The rank"))
        return shapes[0] if len(shapes) == 1 else shapes or None

    def local_boxes(self, rank: int) -> list[Box]:
        """Return the (lower, upper) corners of what a rank holds, in the order that it stores them.

        A strided shard has a box for each run, and an empty shard on a mesh has none.
        """
        boxes: list[Box] = []
        for row in self._table.rows_of(whole_number(rank, "The rank")):
            region = self._table.region(row)
            count = math.prod(sum(one.whole.blocks for one in indices) for indices in region)
            at_most(len(boxes) + count, MAX_RUNS, "The number of boxes", "use coarser strides")
            for runs in itertools.product(*map(runs_of, region)):
                boxes.append((tuple(low for low, _ in runs), tuple(high for _, high in runs)))
        return boxes

    def subarray(self, lower: Iterable[int], upper: Iterable[int]) -> "SubarrayLayout":
        """Return the layout of the box from `lower` to `upper`, as a tensor of its own.

        Its shards are views of this layout's, which its `local_slices` pick out.
        """
        return SubarrayLayout(self, lower, upper)

    def __str__(self) -> str:
        assert self._mesh is not None
        return spell(self._placements, self._nesting, self._mesh)

    def __repr__(self) -> str:
        return f"Layout({self._shape}, {self._mesh}, {str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and (
            self is other or (self._shape, self._identity) == (other._shape, other._identity)
        )

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self._shape, self._identity))

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, (self._shape, self._mesh, str(self))


class BoxLayout(Layout):
    """A layout that lists each rank's boxes."""

    def __init__(self, shape: Iterable[int], boxes: object, strict: bool = True) -> None:
        self._shape = _read_shape(shape)
        self._boxes = read_boxes(self._shape, boxes, strict)
        self._identity = tuple(self._boxes.items())
        self._table = table = table_of_boxes(self._shape, self._boxes, strict)
        self.tiles = strict or (
            table.cells is None
            and table.covered == math.prod(self._shape)
            and len(firsts(key(table.rank, table.region_id)[table.live])) == len(table.live)
        )
        """Whether the boxes neither overlap nor leave a gap, apart from replicas on other ranks."""

    def local_boxes(self, rank: int) -> list[Box]:
        return list(self._boxes.get(whole_number(rank, "The rank"), ()))

    @property
    def boxes(self) -> dict[int, tuple[Box, ...]]:
        return dict(self._boxes)

    def __str__(self) -> str:
        count = sum(map(len, self._boxes.values()))
        return "1 box" if count == 1 else f"{count} boxes"

    def __repr__(self) -> str:
        loose = "" if self.tiles else ", strict=False"
        return f"Layout.from_boxes({self._shape}, {brief(self._boxes)}{loose})"

    def __reduce__(self) -> tuple[Any, ...]:
        return BoxLayout, (self._shape, self._boxes, self.tiles)


class SubarrayLayout(Layout):
    """A box of another layout's tensor, with each element on the ranks that have it there."""

    def __init__(self, base: Layout, lower: Iterable[int], upper: Iterable[int]) -> None:
        if base._table.op or (base._table.summand != 0).any() or not tiles(base):
            raise ShardplanError(
                f"{brief(base)} is partial, or has boxes that overlap or leave gaps, so it has no "
                "subarray; take one of the other side."
            )
        self.base, self.box = base, read_subarray(base.shape, lower, upper)
        self._shape = tuple(high - low for low, high in zip(*self.box, strict=True))
        self._identity = "subarray", base, self.box
        self._table = table_of_subarray(base._table, self.box)

    def local_slices(self, rank: int) -> tuple[slice, ...] | list[tuple[slice, ...]] | None:
        """Return where a rank's shard lies in its shard of the base: a list if it has several."""
        table = self.base._table
        rows = table.rows_of(whole_number(rank, "The rank"))
        slices = [local_slices(table.region(row), self.box) for row in rows]
        return slices[0] if len(slices) == 1 else slices or None

    def __str__(self) -> str:
        return f"{self.base} in [{','.join(f'{a}:{b}' for a, b in zip(*self.box, strict=True))}]"

    def __repr__(self) -> str:
        return f"{self.base!r}.subarray{self.box}"

    def __reduce__(self) -> tuple[Any, ...]:
        return SubarrayLayout, (self.base, *self.box)


def shard_table(layout: Layout) -> ShardTable:
    """Return the table of a layout's shards. This alone says what a layout means."""
    return layout._table


def tiles(layout: Layout) -> bool:
    """Tell whether a layout has every element, and none twice but in whole replicas."""
    return not isinstance(layout, BoxLayout) or layout.tiles


def pasted_of(layout: object) -> Pasted:
    """Return what the text of a layout stated. This has no part in what the layout means."""
    return getattr(layout, "_pasted", Layout._pasted)


def placements_of(layout: Layout) -> tuple[Placement, ...]:
    return layout._placements


def nesting_of(layout: Layout) -> Nesting:
    """Return, for each dim, the mesh axes that split it, outermost first."""
    return layout._nesting


def layout_on(
    shape: Shape, mesh: Mesh, placements: Sequence[Placement], nesting: Nesting
) -> Layout:
    """Build a layout from placements that already fit the shape and the mesh."""
    layout = Layout.__new__(Layout)
    layout._shape = shape
    layout._place(mesh, tuple(placements), nesting)
    return layout


@lru_cache(maxsize=1024)
def with_partial(layout: Layout, instead: Sequence[Placement]) -> Layout:
    """Return the layout with each partial axis placed as in `instead`, which must not split."""
    if layout.mesh is None:
        return layout
    pairs = zip(layout._placements, instead, strict=True)
    placements = [new if isinstance(old, Partial) else old for old, new in pairs]
    return layout_on(layout.shape, layout.mesh, placements, layout._nesting)


def pieces_along(mesh: Mesh, placements: Sequence[Placement], axes: Sequence[int]) -> int:
    """Count the equal pieces into which a dim must divide for these axes to split it evenly."""
    splits = [(mesh.shape[axis], placements[axis]) for axis in axes]
    return math.prod(ranks * (p.factor if isinstance(p, Strided) else 1) for ranks, p in splits)


def check_dtype_fits(layout: Layout, dtype: DType) -> None:
    """Refuse a dtype in which a partial layout's reduction has no exact meaning."""
    table = layout._table
    if dtype.size > _WIDEST_NUMBER:
        size, most = math.prod(layout.shape) * dtype.size, MAX_ELEMENTS * _WIDEST_NUMBER
        at_most(size, most, "The tensor's size in bytes", "move it in parts")
    if table.op:
        check_partial(dtype, table.op if table.denominator == 1 else "avg")


def spell(placements: Sequence[Placement], nesting: Nesting, mesh: Mesh) -> str:
    """Write notation that reads back as this very nesting, numbered only where needed."""
    misleading = _order_in_strides(placements, mesh, len(nesting)) is not None
    words = [str(placement) for placement in placements]
    for axes in nesting:
        strided = any(isinstance(placements[axis], Strided) for axis in axes)
        if list(axes) != sorted(axes) or (misleading and strided):
            for number, axis in enumerate(axes):
                words[axis] += f"[{number}]"
    return ",".join(words)


def _read_shape(shape: object) -> Shape:
    extents = whole_numbers(shape, "The shape")
    at_most(len(extents), MAX_DIMS, "The number of dims", "merge some")
    elements = math.prod(max(extent, 1) for extent in extents)
    at_most(elements, MAX_ELEMENTS, f"The size of shape {extents}", "move the tensor in parts")
    return extents


def _fitted(written: Sequence[Written], shape: Shape, mesh: Mesh) -> list[Written]:
    """Check placements against the shape and the mesh, and count dims from the front."""

    def quoted() -> str:
        return brief(",".join(str(placement) for placement, _ in written))

    if len(written) != len(mesh.shape):
        raise ShardplanError(
            f"The placements {quoted()} number {len(written)}, but mesh {mesh.shape} needs "
            f"{len(mesh.shape)}; give one for each mesh axis, R where it replicates."
        )
    ops = {p.op.replace("avg", "sum") for p, _ in written if isinstance(p, Partial)}
    if len(ops) > 1:
        raise ShardplanError(
            f"The placements {quoted()} mix pending {' and '.join(sorted(ops))}, which do not "
            "commute; reduce one of them first."
        )
    fitted = []
    for (placement, number), ranks in zip(written, mesh.shape, strict=True):
        for field in ("sizes", "weights"):
            listed = getattr(placement, field, None)
            if listed is not None and len(listed) != ranks:
                raise ShardplanError(
                    f"The placement {brief(str(placement))} lists {len(listed)} {field}, but its "
                    f"mesh axis has {ranks} ranks; list one for each, 0 where it has none."
                )
        if isinstance(placement, Split):
            if not -len(shape) <= placement.dim < len(shape):
                remedy = f"use a dim from {-len(shape)} to {len(shape) - 1}"
                raise ShardplanError(
                    f"Dim {placement.dim} in {placement} is out of range for shape {shape}; "
                    f"{remedy if shape else 'a 0-d tensor takes only R or P'}."
                )
            if placement.dim < 0:
                placement = replace(placement, dim=placement.dim + len(shape))
        elif number is not None:
            raise ShardplanError(
                f"{placement}[{number}] has a nesting number but splits no dim; remove the number."
            )
        fitted.append(Written(placement, number))
    return fitted


def _nested(
    written: Sequence[Written], mesh: Mesh, ndim: int
) -> tuple[tuple[Placement, ...], Nesting]:
    """Return the placements and their nesting, from split factors or nesting numbers."""
    placements = tuple(placement for placement, _ in written)
    if all(number is None for _, number in written):
        order = _order_in_strides(placements, mesh, ndim)
        if order is not None:
            return tuple(Shard(p.dim) if isinstance(p, Strided) else p for p in placements), order
    nesting = []
    for dim in range(ndim):
        axes = [a for a, p in enumerate(placements) if isinstance(p, Split) and p.dim == dim]
        numbers = [written[axis].number for axis in axes]
        if any(number is not None for number in numbers):
            if set(numbers) != set(range(len(axes))):
                shown = ", ".join("none" if n is None else str(n) for n in numbers)
                raise ShardplanError(
                    f"The nesting numbers on dim {dim} are {shown}, which is no order; "
                    f"use each of 0 to {len(axes) - 1} once, or no number at all."
                )
            axes = [axes[numbers.index(number)] for number in range(len(axes))]
        nesting.append(tuple(axes))
    return placements, tuple(nesting)


def _order_in_strides(placements: Sequence[Placement], mesh: Mesh, ndim: int) -> Nesting | None:
    """Return the nesting that the split factors spell, if all of them spell one.

    A factor spells an order when it is the product of the later axes that nest outside its own.
    """
    if not any(isinstance(placement, Strided) for placement in placements):
        return None
    nesting: list[list[int]] = [[] for _ in range(ndim)]
    for axis, placement in reversed(list(enumerate(placements))):
        if isinstance(placement, Split):
            later = nesting[placement.dim]
            products = [math.prod(mesh.shape[a] for a in later[:n]) for n in range(len(later) + 1)]
            factor = placement.factor if isinstance(placement, Strided) else 1
            if factor not in products:
                return None
            later.insert(products.index(factor), axis)
    return tuple(map(tuple, nesting))


@lru_cache(maxsize=256)
def _partition_of(extent: int, splits: tuple[tuple[Split, int], ...]) -> Partition:
    """Apply the splits of one dim in turn, outermost first, each with its number of ranks."""
    parts = math.prod([ranks for _, ranks in splits])
    if extent % parts == 0 and all(split == Shard(split.dim) for split, _ in splits):
        return _even_intervals(extent // parts, parts)
    split, ranks = splits[-1]
    parents = _partition_of(extent, splits[:-1])
    if isinstance(split, Contiguous) and isinstance(parents, Intervals):
        return Intervals(split.lengths(parents.sizes, ranks).ravel())
    shares = {size: split.partition(size, ranks) for size in set(parents.sizes.tolist())}
    sets, runs = [], 0
    for parent, size in zip(parents.sets, parents.sizes.tolist(), strict=True):
        for share in shares[size]:
            sets.append(select(parent, share))
            runs += len(sets[-1])
            if runs > MAX_RUNS:
                at_most(runs, MAX_RUNS, "The number of runs in a dim", "nest fewer strided splits")
    return Partition(sets)


@lru_cache(maxsize=256)
def _even_intervals(length: int, count: int) -> Partition:
    """Return one object for all dims and nestings that cut alike, so that they share overlaps."""
    return Intervals(np.full(count, length))


@lru_cache(maxsize=16)
def _ranks_of(mesh: Mesh) -> Ints:
    return np.fromiter(mesh.ranks, np.int64, len(mesh.ranks))


def _position_along(axes: Sequence[int], grid: Shape) -> Ints:
    """Return each place's row-major position in the smaller grid that these axes span."""
    position = np.empty(grid, np.int64)
    others = [axis for axis in range(len(grid)) if axis not in axes]
    sizes = [grid[axis] for axis in axes]
    position.transpose(*others, *axes)[...] = np.arange(math.prod(sizes)).reshape(sizes)
    return position.ravel()


def _table_on_mesh(
    shape: Shape, mesh: Mesh, placements: Sequence[Placement], nesting: Nesting
) -> ShardTable:
    """Build the shard table of a mesh layout, with a row for each rank in mesh order."""
    size = len(mesh.ranks)
    sets = np.zeros((len(shape), size), np.int64)  # stored by dim, as it is read
    partitions = []
    for dim, axes in enumerate(nesting):
        splits = tuple([(cast(Split, placements[axis]), mesh.shape[axis]) for axis in axes])
        partitions.append(_partition_of(shape[dim], splits))
        if axes:
            sets[dim] = _position_along(axes, mesh.shape)
    partials = tuple([(axis, p) for axis, p in enumerate(placements) if isinstance(p, Partial)])
    summand, op, weights, denominator = _summands_of(mesh.shape, partials)
    return ShardTable(
        partitions=tuple(partitions),
        rank=_ranks_of(mesh),
        sets=sets.T,
        summand=summand,
        can_send=np.ones(size, bool),
        op=op,
        weights=weights,
        denominator=denominator,
    )


@lru_cache(maxsize=16)
def _summands_of(
    grid: Shape, partials: tuple[tuple[int, Partial], ...]
) -> tuple[Ints, Reduction | None, Floats, float]:
    """Return a table's summands, op, weights and denominator, given its partial axes."""
    weights, denominator = np.array([1.0]), 1.0
    if not partials:
        return np.zeros(math.prod(grid), np.int64), None, weights, denominator
    for axis, placement in partials:
        own = np.array(placement.weights or [1] * grid[axis], dtype=float)
        weights = (weights[:, None] * own).ravel()
        denominator *= float(own.sum()) if placement.op == "avg" else 1
        op = cast(Reduction, placement.op.replace("avg", "sum"))
    counted = weights.nonzero()[0]
    number = np.full(len(weights), -1)
    number[counted] = np.arange(len(counted))
    summand = number[_position_along([axis for axis, _ in partials], grid)]
    return summand, op if len(counted) > 1 else None, weights[counted], denominator
