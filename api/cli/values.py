"""Makes and checks the test values of `shardplan run`.

Each value is a hash of its index in the whole tensor, so a rank can work out any of them alone.
"""

import math
from typing import Any

import numpy as np
import torch

from ..executor.arrays.torch import TORCH_OPS, torch_dtype
from ..ir.dtypes import DTYPES
from ..ir.errors import ShardplanError, brief
from ..ir.geometry.columns import key, places
from ..ir.geometry.shard_table import ShardTable
from ..ir.layout.layout import shard_table
from ..ir.steps import Tensor
from .world import World

_ODD_MULTIPLIER = 0x2545F4914F6CDD1D


class Values:
    """One rank's test values for one tensor.

    Values that are only moved are arbitrary bits. Those that are reduced or cast are small whole
    numbers, which every dtype holds exactly.
    """

    def __init__(self, tensor: Tensor, rank: int, device: Any, salt: int = 0) -> None:
        """`salt` makes the values differ from those of other tensors."""
        self.salt = salt
        self.source = shard_table(tensor.source.layout)
        self.target = shard_table(tensor.target.layout)
        self.shape, self.rank, self.device = tensor.source.layout.shape, rank, device
        self.dtype, self.result_dtype = DTYPES[tensor.source.dtype], DTYPES[tensor.target.dtype]
        casts = self.dtype != self.result_dtype
        self.computes = bool(self.source.op or self.target.op or casts)

    def inputs(self) -> list[torch.Tensor]:
        """Return this rank's source shards."""
        source, dtype = self.source, torch_dtype(self.dtype.name)
        shapes = source.shapes_of(self.rank)
        shards = [torch.empty(shape, dtype=dtype, device=self.device) for shape in shapes]
        for place in source.places_of(self.rank):
            indices = self._indices(source, place.row)
            if not self.computes:
                values = self._bits(indices)
            else:
                values = self._summand(indices, int(source.summand[place.row])).to(dtype)
            if source.cells:
                shards[place.shard][source.slices_of(place)] = values
            else:
                shards[place.shard] = values
        return shards

    def placeholder(self) -> torch.Tensor:
        """Return the input of a rank with no source shard. It only sets the results' device."""
        return torch.empty(0, device=self.device)

    def check(self, result: Any, world: World | None = None) -> tuple[int, int]:
        """Return how many values this rank got, and how many are wrong. Every rank calls this."""
        shards = [result] if isinstance(result, torch.Tensor) else result or []
        rows = self._by_row(shards)
        reduced = self._reduced(rows, world) if self.target.op and world else None
        wrong = 0
        for row, shard in rows.items():
            indices = self._indices(self.target, row)
            if not self.computes:
                differs = _bytes(_contiguous(shard)) != _bytes(self._bits(indices))
                wrong += int(differs.view(-1, self.dtype.size).any(dim=1).sum())
            else:
                wrong += self._count_wrong(shard if reduced is None else reduced[indices], indices)
        return sum(shard.numel() for shard in rows.values()), wrong

    def _by_row(self, shards: list[torch.Tensor]) -> dict[int, torch.Tensor]:
        """Return a view of the results for each row of the target's shard table to check.

        A box that overlaps others has several rows.
        """
        target, rows = self.target, {}
        shapes = [tuple(shard.shape) for shard in shards]
        if shapes != (due := target.shapes_of(self.rank)):
            raise ShardplanError(f"Rank {self.rank} got shapes {brief(shapes)}, not {brief(due)}.")
        for place in target.places_of(self.rank):
            if target.summand[place.row] >= 0:
                rows[place.row] = shards[place.shard][target.slices_of(place)]
        return rows

    def _indices(self, table: ShardTable, row: int) -> torch.Tensor:
        """Return each element's index in the flattened whole tensor, for one shard."""
        flat = torch.zeros((), dtype=torch.int64, device=self.device)
        for extent, spans in zip(self.shape, table.region(row), strict=True):
            along = np.empty(sum(span.local.size for span in spans), np.int64)
            for span in spans:
                whole, local = (
                    np.add.outer(
                        run.start + run.stride * np.arange(run.blocks), np.arange(run.length)
                    )
                    for run in span
                )
                along[local] = whole
            flat = flat[..., None] * extent + torch.from_numpy(along).to(self.device)
        return flat

    def _mix(self, indices: torch.Tensor, stream: int) -> torch.Tensor:
        """Hash indices to 64-bit integers. Each `stream` gives different values."""
        mixed = (indices + ((stream + 2) << 44)) * _ODD_MULTIPLIER + self.salt
        mixed ^= mixed >> 29
        mixed *= _ODD_MULTIPLIER
        mixed ^= mixed >> 32
        return mixed

    def _bits(self, indices: torch.Tensor) -> torch.Tensor:
        """Return arbitrary bit patterns in the source's dtype, one for each index."""
        size = self.dtype.size
        words = torch.stack([self._mix(indices, word) for word in range(-(-size // 8))], dim=-1)
        raw = _bytes(words).view(-1, max(size, 8))[:, :size]
        raw = raw & 1 if self.dtype.kind == "bool" else raw
        bits = torch.empty(indices.shape, dtype=torch_dtype(self.dtype.name), device=self.device)
        _bytes(bits).view(-1, size).copy_(raw)
        return bits

    def _summand(self, indices: torch.Tensor, summand: int) -> torch.Tensor:
        """Return one summand's values at these indices, or NaN for a shard that is never read."""
        if summand < 0:
            return torch.full_like(indices, math.nan, dtype=torch.float64)
        mixed, summands = self._mix(indices, summand), self.source.summands
        if self.source.op == "product":
            # All factors but one are 1 or -1, so the product cannot overflow.
            carries = self._mix(indices, -1) % summands == summand
            signs = 1 - 2 * (mixed % 2) * (self.dtype.kind not in ("uint", "bool"))
            numbers = torch.where(carries, mixed % 97, signs)
        else:
            numbers = mixed % max(2, 120 // (summands if self.source.op == "sum" else 1))
        return (numbers % 2 if self.dtype.kind == "bool" else numbers).double()

    def _count_wrong(self, found: torch.Tensor, indices: torch.Tensor) -> int:
        """Count the values that differ from the source's summands, reduced and cast."""
        source = self.source
        due = self._summand(indices, 0) * float(source.weights[0])
        for summand in range(1, source.summands):
            term = self._summand(indices, summand) * float(source.weights[summand])
            due = TORCH_OPS[source.op or "sum"](due, term)
        due /= source.denominator
        if self.dtype != self.result_dtype:
            due = _rounded(_rounded(due, self.dtype.name), self.result_dtype.name)
        if self.result_dtype.kind == "bool":
            return int((found.bool() != due.bool()).sum())
        # Whole numbers this small are exact in every dtype, so only scaling rounds.
        scales = source.denominator != 1 or self.target.op == "sum"
        tolerance = 0.0
        if scales and self.result_dtype.divisible:
            tolerance = 4 * torch.finfo(torch_dtype(self.result_dtype.name)).eps
        error = (found.to(torch.complex128 if found.is_complex() else torch.float64) - due).abs()
        return int((~(error <= tolerance * due.abs())).sum())

    def _reduced(self, rows: dict[int, torch.Tensor], world: World) -> torch.Tensor:
        """Reduce a partial target over all ranks, and return the flat result for this replica."""
        target, op = self.target, self.target.op
        assert op is not None
        replica = places(key(target.region_id, target.summand + 1))
        size, identity = math.prod(self.shape), DTYPES["float64"].identity(op)
        result = None
        for number in range(int(replica[target.summand >= 0].max()) + 1):
            whole = torch.full((size,), identity, dtype=torch.float64, device=self.device)
            for row, shard in rows.items():
                if replica[row] == number:
                    weight = target.weights[target.summand[row]] / target.denominator
                    whole[self._indices(target, row)] = shard.real.double() * float(weight)
                    result = whole
            whole.copy_(torch.from_numpy(world.all_reduce(whole.cpu().numpy(), op)))
        return whole if result is None else result


def _rounded(values: torch.Tensor, dtype: str) -> torch.Tensor:
    return values if DTYPES[dtype].kind == "complex" else values.to(torch_dtype(dtype)).double()


def _contiguous(tensor: torch.Tensor) -> torch.Tensor:
    """Return a contiguous tensor. One-byte dtypes go as uint8, since some lack a strided copy."""
    return (tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor).contiguous()


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """View a contiguous tensor as flat bytes. `view` alone may refuse one of 0 or 1 elements."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
