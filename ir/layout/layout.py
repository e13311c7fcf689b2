"""Layouts, which say which elements of a tensor each rank holds."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Protocol, TypeVar, cast

import numpy as np

from ..caches import cached
from ..dtypes import DType, Reduction, check_partial
from ..errors import ShardplanError, brief, whole_number, whole_numbers
from ..geometry.columns import Floats, Ints
from ..geometry.grids import Runs, as_one_run, indices_in, table_of_runs
from ..geometry.index_sets import runs_of, select
from ..geometry.shard_table import Intervals, Partition, ShardTable, even_intervals
from ..limits import MAX_DIMS, MAX_ELEMENTS, MAX_RUNS, at_most
from .boxes import (
    Box,
    check_fits,
    local_slices,
    pieces_of,
    read_boxes,
    table_of_boxes,
    table_of_pieces,
    table_of_subarray,
)
from .halos import Halo, Periodic, Width, read_halos
from .indices import read_dim, read_indices, table_of_indices
from .mesh import Mesh
from .notation import Pasted, read_pasted
from .notation.blacs import descriptor_of, read_descriptor
from .notation.nvmath import NvmathDistribution, read_distribution
from .notation.placements import read_placements, spell
from .placements import Contiguous, Partial, Placement, Shard, Split, Strided
from .placements import Nesting as Nesting

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

Shape = tuple[int, ...]
Slices = tuple[slice, ...]
Indices = tuple[Ints, ...]
Value = TypeVar("Value")
_WIDEST_NUMBER = 16  # the bytes of a complex128


class JaxSharding(Protocol):
    """JAX's NamedSharding."""

    @property
    def spec(self) -> object: ...


class _LayoutOf(Protocol):
    def __call__(
        self, tensor: "Tensor", group: "ProcessGroup | DeviceMesh | None" = None
    ) -> "Layout": ...


PlacementsLike = str | Iterable[object] | NvmathDistribution | JaxSharding
"""Text, a sequence of strings or of torch's placements, or an object of nvmath or JAX."""


class Layout:
    """Which elements of a tensor each rank holds, and whether as reduced or partial values.

    `placements` has one entry per mesh axis: text such as "S(0),R", or a sequence of placements. It
    may also be text that torch, JAX or XLA prints. If that text states a shape or mesh, pass None
    to use it. With an nvmath distribution, the mesh's ranks are rearranged into its process grid.

    Layouts are immutable. Those that are not on a mesh are subclasses.
    """

    of: ClassVar[_LayoutOf]
    """Returns the layout of a DTensor, ShardTensor or ShardedTensor. `shardplan` attaches it."""

    _mesh: Mesh | None = None
    _placements: tuple[Placement, ...] = ()
    _nesting: Nesting = ()
    _pasted = Pasted(None)
    _tiles = True

    def __init__(
        self, shape: Iterable[int] | str | None, mesh: Mesh | str | None, placements: PlacementsLike
    ) -> None:
        if isinstance(mesh, Mesh) and (nvmath := read_distribution(placements, len(mesh.ranks))):
            shape = _read_shape(Pasted(None).with_shape(shape).shape)
            mesh, placements = nvmath.on(shape, mesh.ranks)
        pasted = read_pasted(placements).with_shape(shape)
        self._shape, mesh = _read_shape(pasted.shape), pasted.mesh_or(mesh)
        self._pasted = pasted.on(mesh)
        mesh, placements = self._pasted.in_our_notation(mesh, self._shape)
        self._place(mesh, *read_placements(placements, self._shape, mesh))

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

        With `strict=False`, boxes may overlap or leave gaps. Such a layout can only be a target.
        """
        return BoxLayout(shape, boxes, strict)

    @staticmethod
    def from_indices(
        shape: Iterable[int], indices: Mapping[int, Iterable[int]], dim: int = 0
    ) -> "Layout":
        """Build a layout in which each rank has one tensor: `whole.take(indices[rank], dim)`.

        An index that is listed several times, on one rank or on many, is replicated. If some index
        is not listed at all, the layout can only be a target.
        """
        return IndexLayout(shape, indices, dim)

    @staticmethod
    def from_descriptor(descriptor: Iterable[int], grid: Mesh) -> "Layout":
        """Build the layout that ScaLAPACK's array descriptor states on a BLACS process grid."""
        return Layout(*read_descriptor(descriptor, grid))

    def descriptor(self, grid: Mesh, context: int, rank: int) -> list[int]:
        """Return ScaLAPACK's descriptor of a rank's shard, which is contiguous in Fortran order.

        `grid` is the process grid of the BLACS `context`.
        """
        shapes = self._table.shapes_of(whole_number(rank, "The rank"))
        rows = shapes[0][0] if shapes and self._shape else 0
        return descriptor_of(self._shape, self._mesh, self._placements, grid, context, rows)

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
        return _one_or_list(self._table.shapes_of(whole_number(rank, "The rank")))

    def local_boxes(self, rank: int) -> list[Box]:
        """Return the (lower, upper) corners of the boxes that a rank holds, in storage order.

        A strided shard has a box for each contiguous run, and an empty shard on a mesh has none.
        """
        return [box for runs in local_runs(self, rank) for box, _ in pieces_of(runs)]

    def local_slices(self, rank: int) -> Slices | list[Slices] | None:
        """Return the slices that select a rank's shard from the whole tensor.

        The result is a list if the rank has several shards, and None if it has none. For a shard
        that is not one box, see `global_indices`.
        """
        shards = local_runs(self, rank)
        return _one_or_list([_as_slices(runs, self, rank) for runs in shards])

    def global_indices(self, rank: int) -> Indices | list[Indices] | None:
        """Return, for each dim, the index in the whole tensor of each position in a rank's shard.

        `whole[np.ix_(*indices)]` is the shard. The result is a list if the rank has several
        shards, and None if it has none.
        """
        shards = local_runs(self, rank)
        return _one_or_list([tuple(map(indices_in, runs)) for runs in shards])

    def _runs_of(self, rank: int) -> list[list[Runs]]:
        regions = map(self._table.region, self._table.rows_of(rank))
        return [list(map(runs_of, region)) for region in regions]

    def with_halo(self, width: Width, periodic: Periodic = False) -> "HaloLayout":
        """Return the layout in which each shard also holds the ghost cells around it, corners too.

        Each argument is one value, or one for each dim, and a dim's width may be (before, after).
        A halo ends at the tensor's edge, unless it wraps around there because it is `periodic`.
        The result can only be a target, and its `interior` says where this layout's shards lie.
        """
        return HaloLayout(self, width, periodic)

    def subarray(self, lower: Iterable[int], upper: Iterable[int]) -> "SubarrayLayout":
        """Return the layout of the box from `lower` to `upper`, treated as a separate tensor.

        Its shards are slices of this layout's shards, and its `local_slices` says which.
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

    def __reduce__(self) -> tuple[object, ...]:
        return Layout, (self._shape, self._mesh, str(self))


class BoxLayout(Layout):
    """A layout that lists each rank's boxes."""

    def __init__(self, shape: Iterable[int], boxes: object, strict: bool = True) -> None:
        self._shape = _read_shape(shape)
        self._boxes = read_boxes(self._shape, boxes, strict)
        self._identity = tuple(self._boxes.items())
        self._table = table = table_of_boxes(self._shape, self._boxes, strict)
        self._tiles = strict or (table.cells is None and table.covered == math.prod(self._shape))
        self.strict = self._tiles and len(table.read) == len(table.live)
        """Whether the boxes cover the tensor, and overlap only as replicas on different ranks."""

    def _runs_of(self, rank: int) -> list[list[Runs]]:
        return [[[run] for run in zip(*box, strict=True)] for box in self._boxes.get(rank, ())]

    @property
    def boxes(self) -> dict[int, tuple[Box, ...]]:
        return dict(self._boxes)

    def __str__(self) -> str:
        count = sum(map(len, self._boxes.values()))
        return "1 box" if count == 1 else f"{count} boxes"

    def __repr__(self) -> str:
        loose = "" if self.strict else ", strict=False"
        return f"Layout.from_boxes({self._shape}, {brief(self._boxes)}{loose})"

    def __reduce__(self) -> tuple[object, ...]:
        return BoxLayout, (self._shape, self._boxes, self.strict)


class IndexLayout(Layout):
    """A layout in which each rank stacks the slices that it lists along one dim."""

    def __init__(self, shape: Iterable[int], indices: object, dim: int = 0) -> None:
        self._shape = _read_shape(shape)
        self.dim = read_dim(dim, self._shape)
        self._indices = read_indices(indices, self._shape[self.dim])
        listed = tuple(self._indices.items())
        self._identity = "indices", self.dim, listed
        self._table = table_of_indices(self._shape, listed, self.dim)
        self._tiles = self._table.covered == math.prod(self._shape)

    @property
    def indices(self) -> dict[int, tuple[int, ...]]:
        return dict(self._indices)

    def _runs_of(self, rank: int) -> list[list[Runs]]:
        if not (rows := super()._runs_of(rank)):
            return []
        rows[0][self.dim] = [run for row in rows for run in row[self.dim]]
        return rows[:1]

    def __str__(self) -> str:
        count = sum(map(len, self._indices.values()))
        return f"{count} {'index' if count == 1 else 'indices'} of dim {self.dim}"

    def __repr__(self) -> str:
        return f"Layout.from_indices({self._shape}, {brief(self._indices)}, dim={self.dim})"

    def __reduce__(self) -> tuple[object, ...]:
        return IndexLayout, (self._shape, self._indices, self.dim)


class HaloLayout(Layout):
    """The layout whose shards are those of `base`, each with ghost cells around it."""

    _tiles = False  # ghost cells may be out of date, so they are no replicas to read from

    def __init__(self, base: Layout, width: Width, periodic: Periodic = False) -> None:
        _check_is_plain(base, "halo")
        self.base, self._shape = base, base.shape
        self._halos = read_halos(width, periodic, len(base.shape))
        self.width = tuple((halo.before, halo.after) for halo in self._halos)
        self.periodic = tuple(halo.periodic for halo in self._halos)
        self._identity = "halo", base, self._halos
        table = base._table
        if base.mesh:
            by_dim = [
                [self._widened(dim, runs_of(indices)) for indices in partition.sets]
                for dim, partition in enumerate(table.partitions)
            ]
            self._table = table_of_runs(self._shape, table.rank, by_dim, table.sets)
        else:  # arbitrary boxes form no grid
            shards = [(rank, runs) for rank in base.ranks for runs in self._runs_of(rank)]
            self._table = table_of_pieces([rank for rank, _ in shards], [r for _, r in shards])

    def _widened(self, dim: int, runs: Runs) -> Runs:
        halo = self._halos[dim]
        if not runs or not (halo.before or halo.after):
            return runs
        if (run := as_one_run(runs)) is None:
            raise ShardplanError(
                f"The shards of {brief(self.base)} are not contiguous along dim {dim}, so they "
                "have no halo there; split that dim into blocks, or give it a width of 0."
            )
        return halo.runs(*run, self._shape[dim])

    def _runs_of(self, rank: int) -> list[list[Runs]]:
        shards = self.base._runs_of(rank)
        return [[self._widened(*own) for own in enumerate(runs)] for runs in shards]

    def interior(self, rank: int) -> Slices | list[Slices] | None:
        """Return the slices of a rank's local tensor that leave out its ghost cells.

        The result is a list if the rank has several shards, and None if it has none.
        """
        shards = local_runs(self.base, rank)
        return _one_or_list([tuple(map(Halo.interior, self._halos, runs)) for runs in shards])

    def __str__(self) -> str:
        return f"{self.base} with a {'periodic ' * any(self.periodic)}halo"

    def __repr__(self) -> str:
        return f"{self.base!r}.with_halo({self.width}, periodic={self.periodic})"

    def __reduce__(self) -> tuple[object, ...]:
        return HaloLayout, (self.base, self.width, self.periodic)


class SubarrayLayout(Layout):
    """The layout of one box of a larger tensor. Each element stays on its ranks in `base`."""

    def __init__(self, base: Layout, lower: Iterable[int], upper: Iterable[int]) -> None:
        _check_is_plain(base, "subarray")
        if base._table.cells:
            raise ShardplanError(
                f"{brief(base)} lists indices, so it has no subarray; list fewer indices."
            )
        box = whole_numbers(lower, "The lower corner"), whole_numbers(upper, "The upper corner")
        check_fits(box, base.shape, "The subarray")
        self.base, self.box = base, box
        self._shape = tuple(high - low for low, high in zip(*self.box, strict=True))
        self._identity = "subarray", base, self.box
        self._table = table_of_subarray(base._table, self.box)

    def local_slices(self, rank: int) -> Slices | list[Slices] | None:
        """Return the slices that select a rank's shard from its shard of the larger tensor.

        The result is a list if the rank has several shards, and None if it has none.
        """
        table = self.base._table
        rows = table.rows_of(whole_number(rank, "The rank"))
        return _one_or_list([local_slices(table.region(row), self.box) for row in rows])

    def __str__(self) -> str:
        return f"{self.base} in [{','.join(f'{a}:{b}' for a, b in zip(*self.box, strict=True))}]"

    def __repr__(self) -> str:
        return f"{self.base!r}.subarray{self.box}"

    def __reduce__(self) -> tuple[object, ...]:
        return SubarrayLayout, (self.base, *self.box)


def _one_or_list(by_shard: list[Value]) -> Value | list[Value] | None:
    return by_shard[0] if len(by_shard) == 1 else by_shard or None


def _as_slices(shard: Sequence[Runs], layout: Layout, rank: int) -> Slices:
    slices = []
    for dim, runs in enumerate(shard):
        if (run := as_one_run(runs)) is None:
            raise ShardplanError(
                f"Rank {rank}'s shard of {brief(layout)} is not one slice of dim {dim}; "
                "use global_indices()."
            )
        slices.append(slice(*run))
    return tuple(slices)


def _check_is_plain(layout: Layout, wanted: str) -> None:
    if layout._table.op or (layout._table.summand != 0).any() or not tiles(layout):
        raise ShardplanError(
            f"{brief(layout)} is partial, or has boxes that overlap or leave gaps, so it has no "
            f"{wanted}; take the {wanted} of the other layout."
        )


def local_runs(layout: Layout, rank: int) -> list[list[Runs]]:
    """Return, for each of a rank's local tensors, the intervals that it stores along each dim."""
    return layout._runs_of(whole_number(rank, "The rank"))


def shard_table(layout: Layout) -> ShardTable:
    """Return the layout's shard table, which defines what each rank holds."""
    return layout._table


def tiles(layout: Layout) -> bool:
    """Tell whether a layout covers the tensor, with no overlap except between replicas."""
    return layout._tiles


def check_is_a_source(layout: Layout) -> None:
    """Raise unless a layout gives each element of the tensor one value."""
    if isinstance(layout, HaloLayout):
        raise ShardplanError(
            f"The source {brief(layout)} has ghost cells, which only a target may; "
            "pass its interior, in the layout without the halo, or use a plan's adjoint()."
        )
    if not tiles(layout):
        raise ShardplanError(
            f"The source {brief(layout)} has boxes that overlap or leave a gap, which "
            "only a target may; give each element one owner."
        )


def pasted_of(layout: object) -> Pasted:
    """Return the parsed text that a layout was built from, which may also state a dtype."""
    return getattr(layout, "_pasted", Layout._pasted)


def placements_of(layout: Layout) -> tuple[Placement, ...]:
    return layout._placements


def nesting_of(layout: Layout) -> Nesting:
    """Return, for each dim, the mesh axes that split it, outermost first."""
    return layout._nesting


def layout_on(
    shape: Shape, mesh: Mesh, placements: Sequence[Placement], nesting: Nesting
) -> Layout:
    """Build a layout without parsing or validation. The placements must fit the shape and mesh."""
    layout = Layout.__new__(Layout)
    layout._shape = shape
    layout._place(mesh, tuple(placements), nesting)
    return layout


@cached(1024)
def with_partial(layout: Layout, instead: Sequence[Placement]) -> Layout:
    """Replace each Partial placement by that axis's entry in `instead`, which must not split."""
    if layout.mesh is None:
        return layout
    pairs = zip(layout._placements, instead, strict=True)
    placements = [new if isinstance(old, Partial) else old for old, new in pairs]
    return layout_on(layout.shape, layout.mesh, placements, layout._nesting)


def pieces_along(mesh: Mesh, placements: Sequence[Placement], axes: Sequence[int]) -> int:
    """Return the number that a dim's size must be a multiple of for `axes` to split it evenly."""
    splits = [(mesh.shape[axis], placements[axis]) for axis in axes]
    return math.prod(ranks * (p.factor if isinstance(p, Strided) else 1) for ranks, p in splits)


def check_dtype_fits(layout: Layout, dtype: DType) -> None:
    """Raise if the layout's reduction is undefined for the dtype, or the tensor is too large."""
    table = layout._table
    if dtype.size > _WIDEST_NUMBER:
        size, most = math.prod(layout.shape) * dtype.size, MAX_ELEMENTS * _WIDEST_NUMBER
        at_most(size, most, "The tensor's size in bytes", "move it in parts")
    if table.op:
        check_partial(dtype, table.op if table.denominator == 1 else "avg")


def _read_shape(shape: object) -> Shape:
    extents = whole_numbers(shape, "The shape")
    at_most(len(extents), MAX_DIMS, "The number of dims", "merge some")
    if (elements := math.prod(filter(None, extents))) > MAX_ELEMENTS:
        at_most(elements, MAX_ELEMENTS, f"The size of shape {extents}", "move the tensor in parts")
    return extents


@cached(256)
def _partition_of(extent: int, splits: tuple[tuple[Split, int], ...]) -> Partition:
    """Partition a dim by applying each (split, number of ranks) in turn, outermost first."""
    parts = math.prod([ranks for _, ranks in splits])
    if extent % parts == 0 and all(split == Shard(split.dim) for split, _ in splits):
        return even_intervals(extent // parts, parts)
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


@cached(16)
def _ranks_of(mesh: Mesh) -> Ints:
    return np.fromiter(mesh.ranks, np.int64, len(mesh.ranks))


def _position_along(axes: Sequence[int], grid: Shape) -> Ints:
    """Return, for each mesh position, its row-major index in the submesh of these axes."""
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
    sets = np.zeros((len(shape), size), np.int64)  # dim-major, as it is read dim by dim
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


@cached(16)
def _summands_of(
    grid: Shape, partials: tuple[tuple[int, Partial], ...]
) -> tuple[Ints, Reduction | None, Floats, float]:
    """Return a shard table's summand, op, weights and denominator, given the partial axes."""
    weights, denominator = np.array([1.0]), 1.0
    if not partials:
        return np.zeros(math.prod(grid), np.int64), None, weights, denominator
    for axis, placement in partials:
        of_axis = np.array(placement.weights or [1] * grid[axis], dtype=float)
        weights = (weights[:, None] * of_axis).ravel()
        denominator *= float(of_axis.sum()) if placement.op == "avg" else 1
        op = cast(Reduction, placement.op.replace("avg", "sum"))
    counted = weights.nonzero()[0]
    number = np.full(len(weights), -1)
    number[counted] = np.arange(len(counted))
    summand = number[_position_along([axis for axis, _ in partials], grid)]
    return summand, op if len(counted) > 1 else None, weights[counted], denominator
