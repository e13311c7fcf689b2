"""States a model's weight sync, from a trainer to its servers, as a job for the planner."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from ..ir.dtypes import DTYPES, DTypeLike, dtype_of
from ..ir.errors import ShardplanError, about, brief
from ..ir.geometry.columns import Ints, total
from ..ir.layout.layout import Layout, Shape, shard_table
from ..ir.plan import Objective
from ..ir.topology import Topology
from ..job import Job
from ..planner import checked_options
from ..transfer.quantizing import SCALE_SUFFIX, BlockScaled, block_in, shape_of_scales
from .parallelism import Axis, Parallelism, layout_of
from .weights import Model


class Placed(NamedTuple):
    """A tensor on the GPUs of one side."""

    shape: Shape
    dtype: str
    axes: tuple[Axis, ...]
    ranks: tuple[int, ...]

    def layout(self) -> Layout:
        return layout_of(self.shape, self.axes, self.ranks)


@dataclass(frozen=True)
class Sync:
    """A model, the parallelism of its trainer and its servers, and the options of the plan.

    `dtype` is what the servers hold, and an fp8 dtype means block fp8. By default the trainer has
    the ranks from 0 up, and the servers those from the next node on.
    """

    model: Model
    train: Parallelism
    serve: Parallelism
    dtype: "DTypeLike | None" = None
    topology: Topology | str | None = None
    objective: Objective = "time"
    memory_limit: int | str | None = None
    src_ranks: Sequence[int] | None = None
    dst_ranks: Sequence[int] | None = None
    gpu_memory: int | None = None

    def __post_init__(self) -> None:
        sides = ("trainer", self.train, self.src_ranks), ("servers", self.serve, self.dst_ranks)
        for side, parallelism, ranks in sides:
            with about(f"The {side}, {parallelism}"):
                parallelism.check(self.model)
                if ranks is not None and not len(ranks) == len(set(ranks)) == parallelism.gpus:
                    raise ShardplanError(
                        f"The ranks {brief(ranks)} are not {parallelism.gpus:,} different ones; "
                        "list one for each GPU."
                    )
        if self.gpu_memory is not None and self.gpu_memory < 2**20:
            raise ShardplanError(
                f"A GPU of {self.gpu_memory} bytes is too small; write like 80GiB."
            )
        if DTYPES[self.served_dtype].kind != "float" or "float4" in self.served_dtype:
            raise ShardplanError(f"Weights cannot be served as {self.dtype}; use bf16 or fp8.")

    @property
    def cluster(self) -> Topology | str:
        """The topology or its name. A model is priced for H100s unless the user names another."""
        return "h100" if self.topology is None else self.topology

    @cached_property
    def trainers(self) -> Sequence[int]:
        return self.src_ranks or range(self.train.gpus)

    @cached_property
    def servers(self) -> Sequence[int]:
        topology = checked_options(self.cluster, None)[0]
        node = (topology and topology.ranks_per_node) or 1
        first = (max(self.trainers) // node + 1) * node
        return self.dst_ranks or range(first, first + self.serve.gpus)

    @cached_property
    def served_dtype(self) -> str:
        return dtype_of(self.dtype or ("fp8" if self.model.block else self.model.dtype)).name

    @cached_property
    def quantization(self) -> BlockScaled | None:
        """The rule by which the trainer quantises its matrices before it sends them, if any."""
        if DTYPES[self.served_dtype].size > 1:
            return None
        return BlockScaled(self.served_dtype, self.model.block or BlockScaled.block)

    @cached_property
    def tensors(self) -> dict[str, tuple[Placed, Placed]]:
        """Each tensor that is sent, on the trainer and on the servers."""
        moves = cache(lambda *arguments: list(self._moves(*arguments)))
        return {
            name + suffix: ends
            for name, weight in self.model.weights.items()
            if not weight.is_tied or self.serve["pp"] > 1
            for suffix, ends in moves(*self._placed[name], weight.is_quantized)
        }

    @cached_property
    def _placed(self) -> dict[str, tuple[Placed, Placed]]:
        """Each weight on the trainer and on the servers, in the model's own dtype."""
        layers = self.model.layers or 1
        trainers = self.train.ranks_by_layer(self.trainers, layers)
        servers = self.serve.ranks_by_layer(self.servers, layers)
        return {
            name: (
                Placed(w.shape, w.dtype, self.train.axes_of(w), trainers[w.layer]),
                Placed(w.shape, w.dtype, self.serve.axes_of(w), servers[w.layer]),
            )
            for name, w in self.model.weights.items()
        }

    def _moves(
        self, held: Placed, wanted: Placed, is_quantized: bool
    ) -> Iterator[tuple[str, tuple[Placed, Placed]]]:
        """Yield the suffix and the two ends of a weight as it is sent, and of its scales."""
        if not (rule := self.quantization):
            is_cast = held.dtype == self.model.dtype
            yield "", (held, wanted._replace(dtype=self.served_dtype) if is_cast else wanted)
        elif not is_quantized:
            yield "", (held, wanted)
        else:
            dtype, grid = self.served_dtype, shape_of_scales(held.shape, rule)
            yield "", (held._replace(dtype=dtype), wanted._replace(dtype=dtype))
            # Quantising leaves all scales on each of the weight's ranks.
            copies = tuple(Axis(axis.name, axis.size) for axis in held.axes)
            cut = _dims_with_cut_blocks(wanted, rule)
            axes = tuple(Axis(a.name, a.size) if a.dim in cut else a for a in wanted.axes)
            scales = Placed(grid, "float32", copies, held.ranks)
            yield SCALE_SUFFIX, (scales, Placed(grid, "float32", axes, wanted.ranks))

    @cached_property
    def with_cut_blocks(self) -> list[str]:
        """The quantised weights whose shards on the servers end inside a block."""
        rule = self.quantization
        return [
            name
            for name, (_, wanted) in self.tensors.items()
            if rule and wanted.dtype == rule.dtype and _dims_with_cut_blocks(wanted, rule)
        ]

    @cached_property
    def job(self) -> Job:
        ends = self.tensors.items()
        topology, limit = checked_options(self.cluster, self.memory_limit)
        return Job(
            {name: (held.layout(), wanted.layout()) for name, (held, wanted) in ends},
            {name: (held.dtype, wanted.dtype) for name, (held, wanted) in ends},
            topology,
            self.objective,
            limit,
        )

    @cached_property
    def weight_bytes(self) -> tuple[Ints, Ints]:
        """The bytes of the trainer's weights on each rank, and those of the servers'."""
        held = (
            self._placed[name][0]
            for name, weight in self.model.weights.items()
            if not weight.is_tied or self.train["pp"] > 1
        )
        served = (wanted for _, wanted in self.tensors.values())
        return self.bytes_by_rank(held), self.bytes_by_rank(served)

    def bytes_by_rank(self, tensors: Iterable[Placed]) -> Ints:
        """Add up the bytes that each rank holds of some tensors."""
        found = np.zeros(max(*self.trainers, *self.servers) + 1, np.int64)
        for placed, count in Counter(tensors).items():
            table, size = shard_table(placed.layout()), DTYPES[placed.dtype].size
            found += total(table.rank, table.size * (size * count), len(found))
        return found


def _dims_with_cut_blocks(placed: Placed, rule: BlockScaled) -> set[int]:
    pieces = [1] * len(placed.shape)
    for axis in placed.axes:
        if axis.dim is not None and axis.size > 1:
            pieces[axis.dim] *= axis.size * axis.fused
    dims = enumerate(zip(placed.shape, pieces, block_in(placed.shape, rule), strict=True))
    return {dim for dim, (extent, count, block) in dims if count > 1 and extent % (count * block)}
