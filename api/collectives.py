"""Differentiable collectives on uneven shards. Each is a pair of layouts and a cached plan.

They take torch tensors or NumPy arrays. Ranks are those of `group`. Every call starts by comparing
shapes, so that a mistake raises the same error on every rank. A rank with no result gets None, or
an empty tensor if gradients are tracked; run backward from it too. `replicated_loss` is as for
`shardplan.execute`.
"""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import accumulate, cycle, pairwise
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar, cast

import numpy as np

from .compiling import never_compiled
from .executor import Reports, agreed, dtype_name, handshake, library_of, listed, member_of
from .executor.arrays.numpy import numpy_dtype
from .ir.caches import cached
from .ir.errors import ShardplanError, brief, whole_number, whole_numbers
from .ir.layout.layout import Layout
from .ir.layout.mesh import Mesh
from .ir.layout.placements import PARTIAL_OPS, Partial, Placement, Replicate, Shard
from .job_topology import job_topology, own_host
from .planner import plan
from .running import execute
from .shards import ShardMetadata, shard_metadata
from .shards.layouts import layout_of_shapes
from .types import Group

if TYPE_CHECKING:
    import torch

__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "broadcast",
    "gather",
    "recv",
    "reduce",
    "reduce_scatter",
    "scatter",
    "send",
]

Array = TypeVar("Array")
"""A torch tensor or a NumPy array. A result is of the kind that was passed."""
Sizes = Sequence[int] | None


@never_compiled
def all_reduce(
    tensor: Array, op: str = "sum", group: Group = None, *, replicated_loss: bool = False
) -> Array:
    """Return the sum, avg, max, min or product of all ranks' tensors, on every rank."""
    call = _Call(tensor, group, collective="all_reduce", op=op, replicated_loss=replicated_loss)
    return call.run(call.summands(op), call.on_all(Replicate()), replicated_loss)


@never_compiled
def reduce(tensor: Array, dst: int = 0, op: str = "sum", group: Group = None) -> Array | None:
    """Return the reduction of all ranks' tensors on rank `dst`."""
    call = _Call(tensor, group, collective="reduce", op=op, dst=dst)
    return call.run_or_none(call.summands(op), call.on_one(dst))


@never_compiled
def reduce_scatter(
    tensor: Array, dim: int = 0, sizes: Sizes = None, op: str = "sum", group: Group = None
) -> Array:
    """Reduce all ranks' tensors, and split the result along `dim` by `sizes` or as torch.chunk."""
    call = _Call(tensor, group, collective="reduce_scatter", op=op, dim=dim, sizes=sizes)
    return call.run(call.summands(op), call.split(dim))


@never_compiled
def broadcast(
    tensor: Array | None, src: int = 0, group: Group = None, *, replicated_loss: bool = False
) -> Array:
    """Return the tensor of rank `src` on every rank. Another rank's tensor sets only its device."""
    call = _Call(tensor, group, collective="broadcast", src=src, replicated_loss=replicated_loss)
    return call.run(call.from_one(src), call.on_all(Replicate()), replicated_loss)


@never_compiled
def scatter(
    tensor: Array | None,
    src: int = 0,
    dim: int = 0,
    sizes: Sizes = None,
    group: Group = None,
) -> Array:
    """Split the tensor of rank `src` along `dim` among the ranks. Only `src` must give `sizes`."""
    call = _Call(tensor, group, collective="scatter", src=src, dim=dim, sizes=sizes)
    return call.run(call.from_one(src), call.split(dim))


@never_compiled
def all_gather(
    tensor: Array, dim: int = 0, group: Group = None, *, replicated_loss: bool = False
) -> Array:
    """Concatenate all ranks' tensors along `dim`, on every rank. Their sizes there may differ."""
    call = _Call(tensor, group, collective="all_gather", dim=dim, replicated_loss=replicated_loss)
    return call.run(call.joined(dim), call.on_all(Replicate()), replicated_loss)


@never_compiled
def gather(tensor: Array, dst: int = 0, dim: int = 0, group: Group = None) -> Array | None:
    """Concatenate all ranks' tensors along `dim`, on rank `dst`."""
    call = _Call(tensor, group, collective="gather", dst=dst, dim=dim)
    return call.run_or_none(call.joined(dim), call.on_one(dst))


@never_compiled
def all_to_all(
    tensor: Array,
    split_dim: int = 0,
    concat_dim: int = 0,
    sizes: Sizes = None,
    group: Group = None,
) -> Array:
    """Split each rank's tensor along `split_dim`, and join the parts received along `concat_dim`.

    If both are the same dim, `sizes` may differ between ranks, and say how much each rank sends.
    """
    call = _Call(
        tensor,
        group,
        collective="all_to_all",
        split_dim=split_dim,
        concat_dim=concat_dim,
        sizes=sizes,
    )
    source, dim = call.joined(concat_dim), call.dim(split_dim)
    if dim != call.dim(concat_dim):
        return call.run(source, call.split(dim))
    # The whole tensor is all ranks' tensors joined, and a rank wants one box from each.
    counts = [_split_sizes(report, call.ranks, dim) for report in call.reports.values()]
    before, after = call.shape[:dim], call.shape[dim + 1 :]
    boxes: dict[int, list[Any]] = {rank: [] for rank in call.ranks}
    edges = accumulate((count for own in counts for count in own), initial=0)
    for rank, (start, stop) in zip(cycle(call.ranks), pairwise(edges)):
        boxes[rank].append(((*[0] * dim, start, *[0] * len(after)), (*before, stop, *after)))
    target = Layout.from_boxes(call.shape, boxes)
    if call.is_tracked:
        import torch

        parts = listed(call.run(source, target))
        return cast(Array, torch.cat(parts, dim) if len(parts) > 1 else parts[0])
    stops = list(accumulate(own[call.group.rank] for own in counts))
    library = library_of(tensor, "The tensor")
    like = library.accept_input(tensor, "The tensor")
    joined = library.empty((*before, stops[-1], *after), dtype_name(like.dtype), like.device)
    slices = [(*[slice(None)] * dim, slice(*ends)) for ends in pairwise([0, *stops])]
    call.run_or_none(source, target, out=[joined[part] for part in slices])
    return cast(Array, library.for_the_caller(joined))


def _split_sizes(report: "_Report", ranks: tuple[int, ...], dim: int) -> Sequence[int]:
    """Return how many indices along `dim` a rank sends to each rank."""
    shape, sizes = report.tensor.shapes[0], report.sizes
    if sizes and len(sizes) == len(ranks) and sum(sizes) == shape[dim]:
        return sizes
    parts: Any = _layout(shape, ranks, Shard(dim, sizes))  # it words the error for wrong sizes
    return [parts.local_shape(rank)[dim] for rank in ranks]


@never_compiled
def send(tensor: Array, dst: int, group: Group = None) -> Array | None:
    """Send to a rank that calls `recv`. Run backward from the result to receive the gradient."""
    return _pair(tensor, member_of(group).rank, dst, group)


@never_compiled
def recv(src: int, group: Group = None, *, device: "torch.device | str | None" = None) -> Any:
    """Return the tensor that rank `src` sends, whatever its shape and dtype."""
    placeholder = None
    if device is not None:
        import torch

        placeholder = torch.empty(0, device=device)
    return _pair(placeholder, src, member_of(group).rank, group)


def _pair(tensor: Array | None, src: int, dst: int, group: Group) -> Array | None:
    ranks = sorted({whole_number(src, "The src"), whole_number(dst, "The dst")})
    if len(ranks) < 2 or ranks[1] >= member_of(group).size:
        raise ShardplanError(
            f"Rank {src} cannot send to rank {dst}; name another rank of the group."
        )
    call = _Call(tensor, group, ranks, collective="send and recv", src=src, dst=dst)
    return call.run_or_none(call.from_one(src), call.on_one(dst))


@cached(1024)
def _layout(shape: tuple[int, ...], ranks: tuple[int, ...], placement: Placement) -> Layout:
    return Layout(shape, Mesh([len(ranks)], ranks=ranks), [placement])


_layout_of_shapes = cached(1024)(layout_of_shapes)


class _Report(NamedTuple):
    """What a rank tells the others about its call. The `arguments` must be equal on all ranks."""

    tensor: ShardMetadata
    arguments: dict[str, bool | int | str]
    sizes: tuple[int, ...] | None
    host: str
    is_numpy: bool


class _Call(Generic[Array]):
    """One call of a collective. It compares the ranks' arguments, builds layouts and runs a plan.

    Build the source first, with `summands`, `from_one` or `joined`, as those set `shape`.
    """

    shape: tuple[int, ...]

    def __init__(
        self,
        tensor: Array | None,
        group: Group,
        ranks: Sequence[int] | None = None,
        **arguments: Any,
    ) -> None:
        self.tensor, self.group = tensor, member_of(group)
        self.ranks = tuple(ranks or range(self.group.size))

        def describe_call() -> _Report:
            return self._describe(arguments)

        self.reports = handshake(_Report, describe_call, self.ranks, self.group)
        for field in sorted(arguments.keys() - {"sizes"}, key=lambda field: field != "collective"):
            agreed(
                {rank: report.arguments.get(field) for rank, report in self.reports.items()}, field
            )
        self.holders = Reports({rank: report.tensor for rank, report in self.reports.items()})

    def _describe(self, arguments: dict[str, Any]) -> _Report:
        tensor = shard_metadata(
            [] if self.tensor is None else [self.tensor], f"Rank {self.group.rank}'s tensor"
        )
        if tensor.requires_grad:
            tensor = tensor._replace(requires_grad=sys.modules["torch"].is_grad_enabled())
        checked, sizes = {}, None
        for field, value in arguments.items():
            if field == "sizes":
                sizes = None if value is None else whole_numbers(value, "The sizes")
                continue
            if field == "op" and value not in PARTIAL_OPS:
                raise ShardplanError(
                    f"The op {brief(value)} is unknown; use one of {', '.join(PARTIAL_OPS)}."
                )
            elif field == "replicated_loss":
                value = bool(value)
            elif field not in ("op", "collective"):
                value = whole_number(value, f"The {field}", -64 if "dim" in field else 0)
            checked[field] = value
        return _Report(
            tensor, checked, sizes, own_host(), isinstance(self.tensor, np.ndarray | np.generic)
        )

    def _shapes(self) -> dict[int, tuple[int, ...]]:
        for rank, report in self.holders.items():
            if not report.shapes:
                raise ShardplanError(
                    f"Rank {rank} passes None, but its data is needed; pass a tensor."
                )
        return {rank: report.shapes[0] for rank, report in self.holders.items()}

    def dim(self, dim: int) -> int:
        if not -len(self.shape) <= dim < len(self.shape):
            raise ShardplanError(f"Dim {dim} is out of range for shape {self.shape}; name another.")
        return dim % len(self.shape)

    def summands(self, op: str) -> Layout:
        self.shape = agreed(self._shapes(), "shape") or ()
        return self.on_all(Partial(op))

    def from_one(self, rank: int) -> Layout:
        self.holders = Reports({rank: self.holders[self._member(rank)]})
        self.shape = tuple(self._shapes()[rank])
        return self.on_one(rank)

    def joined(self, dim: int) -> Layout:
        shapes = self._shapes()
        agreed({rank: len(shape) for rank, shape in shapes.items()}, "number of dims")
        self.shape = shapes[self.ranks[0]]
        dim = self.dim(dim)
        agreed({r: s[:dim] + s[dim + 1 :] for r, s in shapes.items()}, f"shape outside dim {dim}")
        mesh = Mesh([len(self.ranks)], ranks=self.ranks)
        layout = _layout_of_shapes(mesh, f"S({dim})", tuple(shapes.values()), None)
        self.shape = layout.shape
        return layout

    def split(self, dim: int) -> Layout:
        sizes = self.reports.agreed(lambda report: report.sizes, "sizes")
        return self.on_all(Shard(self.dim(dim), sizes))

    def on_all(self, placement: Placement) -> Layout:
        return _layout(self.shape, self.ranks, placement)

    def on_one(self, rank: int) -> Layout:
        return _layout(self.shape, (self._member(rank),), Replicate())

    def _member(self, rank: int) -> int:
        if rank not in self.ranks:
            raise ShardplanError(
                f"Rank {rank} is not in the group of {len(self.ranks)}; name one that is."
            )
        return int(rank)

    def run(self, source: Layout, target: Layout, replicated_loss: bool = False) -> Array:
        """Run a collective that gives every rank one tensor."""
        return cast(Array, self.run_or_none(source, target, replicated_loss))

    @property
    def is_tracked(self) -> bool:
        """Whether any rank wants a gradient. Every rank then has a part in the backward pass."""
        return any(report.requires_grad for report in self.holders.values())

    def run_or_none(
        self, source: Layout, target: Layout, replicated_loss: bool = False, out: Any = None
    ) -> Array | None:
        """Plan the move between two layouts, and run it on this rank's tensor."""
        dtype = str(self.holders.agreed(lambda report: report.dtype, "dtype"))
        device_type = str(
            self.reports.agreed(lambda report: report.tensor.device_type, "device type")
        )
        local: Any = self.tensor
        if self.group.rank not in self.holders:
            local = self._placeholder(dtype, device_type)
        if self.is_tracked and not local.requires_grad:
            local = local.detach().requires_grad_()
        on_nccl = self.group.transport.is_like_nccl(device_type)
        hosts = [getattr(self.reports.get(rank), "host", None) for rank in range(self.group.size)]
        topology = job_topology(self.group, on_nccl, hosts=hosts)
        torch = sys.modules.get("torch")
        with torch.set_grad_enabled(self.is_tracked) if torch else nullcontext():
            result = execute(
                plan(source, target, dtype, topology),
                local,
                out,
                self.group,
                check=False,
                replicated_loss=replicated_loss,
            )
        return cast(Array | None, result)

    def _placeholder(self, dtype: str, device_type: str) -> Any:
        """Return an empty array of the kind, and on the device, that this rank's result takes."""
        like: Any = self.tensor
        (sender,) = self.holders
        if (
            self.reports[sender if like is None else self.group.rank].is_numpy
            and not self.is_tracked
        ):
            return np.empty(0, numpy_dtype(dtype))
        from .executor.arrays.torch import TORCH

        if like is not None:
            return TORCH.empty((0,), dtype, like.device)
        device = "cpu" if device_type == "cpu" else self.group.transport.on(None).device
        return TORCH.empty((0,), dtype, device)
