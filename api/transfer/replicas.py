"""Checks that the ranks which hold the same part of a source hold the same values.

Each rank multiplies samples of its replicas by pseudo-random weights, and adds them up. The weights
of one sample sum to zero over its replicas, so the ranks' checksums do too if the replicas agree.
One number from each rank therefore checks a whole model.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..executor import copy_all, library_of, listed
from ..ir.dtypes import dtype_of
from ..ir.errors import ShardplanError, brief
from ..ir.layout.layout import Layout, Shape, shard_table
from .catalog import Catalog
from .entries import sample_slices
from .peers import Peers

# Each shard's samples start on a multiple of this, so that they can be viewed in any dtype.
_ALIGNMENT, _WORD_BYTES = 16, 4


class _Replica(NamedTuple):
    """One of this rank's shards that other shards repeat."""

    shard: int
    values: int
    """A number that all replicas of these elements share."""
    position: int
    copies: int
    slices: tuple[Any, ...]
    grid: Shape


class _Sampled(NamedTuple):
    """A replica, and the bytes of the buffer in which its samples are kept."""

    name: str
    replica: _Replica
    start: int
    stop: int


class ReplicaCheck:
    """Compares samples of the replicas of some of a catalog's tensors."""

    def __init__(self, catalog: Catalog, names: Iterable[str], peers: Peers) -> None:
        self._peers = peers
        self._sampled: list[_Sampled] = []
        self._buffer: Any = None
        self._views: list[Any] = []
        self._buffer_is_for: object = None
        replicas_in, size = cache(lambda layout: _replicas(layout, peers.rank)), 0
        blocks = []
        for name in names:
            for replica in replicas_in(catalog[name].layout):
                length = math.prod(replica.grid) * dtype_of(catalog[name].dtype).size
                self._sampled.append(_Sampled(name, replica, size, size + length))
                padded = -(-length // _ALIGNMENT) * _ALIGNMENT
                previous = (replica.position - 1) % replica.copies
                key = catalog.numbers[name], replica.values, replica.position, previous
                blocks.append((*key, size // _WORD_BYTES, padded // _WORD_BYTES))
                size += padded
        self._weights = _weights(np.array(blocks, np.int64).reshape(-1, 6))

    def checksum(self, shards: Mapping[str, Any]) -> Any:
        """Return this rank's checksum, on its shards' device. The host does not wait for it."""
        if not self._sampled or self._peers.is_fake:
            return 0
        library = library_of(listed(shards[self._sampled[0].name])[0], "A shard")
        samples = [
            library.accept_input(listed(shards[name])[replica.shard], "A shard")[replica.slices]
            for name, replica, _, _ in self._sampled
        ]
        kinds = [(sample.dtype, sample.device, sample.shape) for sample in samples]
        if kinds != self._buffer_is_for:
            self._allocate(library, samples)
            self._buffer_is_for = kinds
        with library.context(self._buffer.device).entered():
            copy_all(library, self._views, samples)
            return (self._words * self._weights_on_device).sum()

    def _allocate(self, library: Any, samples: list[Any]) -> None:
        """Allocate one buffer for all the samples, on a GPU if any sample is on one.

        Raise if a sample's shape or size in bytes has changed.
        """
        device = next((s.device for s in samples if str(s.device) != "cpu"), samples[0].device)
        int32, int64 = (library.empty((0,), name, device).dtype for name in ("int32", "int64"))
        self._buffer = library.from_bytes(bytes(len(self._weights) * _WORD_BYTES), device)
        self._words = self._buffer.view(int32)
        self._weights_on_device = library.from_bytes(self._weights.tobytes(), device).view(int64)
        self._views = []
        for (name, replica, start, stop), sample in zip(self._sampled, samples, strict=True):
            if (sample.shape, sample.nbytes) != (replica.grid, stop - start):
                raise ShardplanError(
                    f"Tensor {brief(name)} of src has a new shape or dtype; keep it as it was."
                )
            self._views.append(self._buffer[start:stop].view(sample.dtype).reshape(replica.grid))

    def check(self, total: int) -> None:
        """Raise on all ranks if replicas differ, naming the tensor and two ranks that disagree.

        `total` is the sum of all ranks' checksums, which is 0 modulo 2**64 if replicas are equal.
        """
        if not total % 2**64:
            return

        def hash_samples() -> list[tuple[str, int, str]]:
            data = (
                library_of(self._buffer, "A sample").to_bytes(self._buffer)
                if self._sampled
                else b""
            )
            return [
                (name, replica.values, hashlib.sha256(data[start:stop]).hexdigest()[:16])
                for name, replica, start, stop in self._sampled
            ]

        first: dict[tuple[str, int], tuple[int, str]] = {}
        for rank, hashes in self._peers.gather(list[tuple[str, int, str]], hash_samples).items():
            for name, values, digest in hashes:
                other, theirs = first.setdefault((name, values), (rank, digest))
                if theirs != digest:
                    raise ShardplanError(
                        f"Ranks {other} and {rank} hold different values for the same part of "
                        f"{brief(name)}. Give different weights different names, as for layers or "
                        "experts that each rank numbers from 0, and pass a shard with its layout."
                    )
        raise AssertionError("the checksums differ, but no samples do")


def _replicas(layout: Layout, rank: int) -> list[_Replica]:
    table, found = shard_table(layout), []
    rows_with: dict[int, list[int]] = defaultdict(list)
    for row, values in zip(table.live.tolist(), table.value_id[table.live].tolist(), strict=True):
        rows_with[values].append(row)
    for row, shard, offsets, shape in table.places_of(rank):
        rows = rows_with[values := int(table.value_id[row])]
        if len(rows) > 1 and row in rows:
            place = values, rows.index(row), len(rows)
            found.append(_Replica(shard, *place, *sample_slices(shape, offsets)))
    return found


def _weights(blocks: NDArray[np.int64]) -> NDArray[np.uint64]:
    """Return each word's weight: a hash for this replica, less that for the one before it.

    Each row of `blocks` has a tensor, a region, two positions among replicas, a start and a length.
    """
    tensor, values, position, previous, start, _ = blocks.repeat(blocks[:, -1], axis=0).T
    word = np.arange(len(start)) - start

    def hashed(*columns: NDArray[np.int64]) -> NDArray[np.uint64]:
        state = np.zeros(len(word), np.uint64)
        for column in columns:  # each round is a step of SplitMix64
            state += column.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
            state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
            state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
            state ^= state >> np.uint64(31)
        return state

    return hashed(tensor, values, word, position) - hashed(tensor, values, word, previous)
