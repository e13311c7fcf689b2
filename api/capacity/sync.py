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
from .weights import Model, Weight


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
    the ranks from 0 up, and the servers those after it.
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
        first = max(self.trainers) + 1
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
        moves = cache(lambda weight: list(self._moves(weight)))
        return {
            name + suffix: ends
            for name, weight in self.model.weights.items()
            if not weight.is_tied or self.serve["pp"] > 1
            for suffix, ends in moves(weight)
        }

    def _moves(self, weight: Weight) -> Iterator[tuple[str, tuple[Placed, Placed]]]:
        """Yield the suffix and the two ends of a weight, and of its scales."""
        held, wanted = self._on_trainer(weight), self._placed(weight, self.serve, self.servers)
        if not (rule := self.quantization):
            is_cast = weight.dtype == self.model.dtype
            yield "", (held, wanted._replace(dtype=self.served_dtype) if is_cast else wanted)
        elif not weight.is_quantized:
            yield "", (held, wanted)
        else:
            dtype, grid = self.served_dtype, shape_of_scales(weight.shape, rule)
            yield "", (held._replace(dtype=dtype), wanted._replace(dtype=dtype))
            # Quantising leaves all scales on each of the weight's ranks.
            copies = tuple(Axis(axis.name, axis.size) for axis in held.axes)
            cut = _dims_with_cut_blocks(wanted, rule)
            axes = tuple(Axis(a.name, a.size) if a.dim in cut else a for a in wanted.axes)
            scales = Placed(grid, "float32", copies, held.ranks)
            yield SCALE_SUFFIX, (scales, Placed(grid, "float32", axes, wanted.ranks))

    def _on_trainer(self, weight: Weight) -> Placed:
        return self._placed(weight, self.train, self.trainers)

    def _placed(self, weight: Weight, parallelism: Parallelism, ranks: Sequence[int]) -> Placed:
        stage = parallelism.ranks_of_stage(ranks, parallelism.stage_of(weight, self.model))
        return Placed(weight.shape, weight.dtype, parallelism.axes_of(weight), stage)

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
        layout, ends = cache(Placed.layout), self.tensors.items()
        topology, limit = checked_options(self.cluster, self.memory_limit)
        return Job(
            {name: (layout(held), layout(wanted)) for name, (held, wanted) in ends},
            {name: (held.dtype, wanted.dtype) for name, (held, wanted) in ends},
            topology,
            self.objective,
            limit,
        )

    @cached_property
    def weight_bytes(self) -> tuple[Ints, Ints]:
        """The bytes of the trainer's weights on each rank, and those of the servers'."""
        weights = self.model.weights.values()
        own = Counter(weight for weight in weights if not weight.is_tied or self.train["pp"] > 1)
        held = (self._on_trainer(weight) for weight in own)
        served = Counter(wanted for _, wanted in self.tensors.values())
        return self.bytes_by_rank(zip(held, own.values(), strict=True)), self.bytes_by_rank(
            served.items()
        )

    def bytes_by_rank(self, tensors: Iterable[tuple[Placed, int]]) -> Ints:
        """Add up the bytes that each rank holds of tensors, each given with its count."""
        found = np.zeros(max(*self.trainers, *self.servers) + 1, np.int64)
        layout = cache(Placed.layout)
        for placed, count in tensors:
            table, size = shard_table(layout(placed)), DTYPES[placed.dtype].size
            found += total(table.rank, table.size * (size * count), len(found))
        return found


def _dims_with_cut_blocks(placed: Placed, rule: BlockScaled) -> set[int]:
    pieces = [1] * len(placed.shape)
    for axis in placed.axes:
        if axis.dim is not None and axis.size > 1:
            pieces[axis.dim] *= axis.size * axis.fused
    dims = enumerate(zip(placed.shape, pieces, block_in(placed.shape, rule), strict=True))
    return {dim for dim, (extent, count, block) in dims if count > 1 and extent % (count * block)}
