"""Finds the elements that have changed since a version, and encodes them without loss.

Each element has a stamp of one byte, which says in which version its bits last changed. So the
changes since any recent version can be found in any view of a shard. A delta has their positions
and their new bits, and stays right if it has more positions than it needs.
"""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import zstandard
from numpy.typing import NDArray
from torch import Tensor

from ...executor.readers.reader import Views, as_bytes
from ...ir.errors import ShardplanError
from ...ir.geometry.strided_copies import StridedView

_LAST_STAMP, _STAMPS_DROPPED = 255, 128
# So many elements are compared at a time, which keeps the result in the processor's cache.
_CHUNK = 2**18
# With more changes than this share, a delta would save too little to pay for its encoding.
_DENSE = 0.25
_GAP = np.dtype("<u4")


class Stamps(NamedTuple):
    """For each tensor and shard, the serial number of each element's last change, less `first`."""

    first: int
    of: dict[int, list[NDArray[np.uint8]]]


class History:
    """The changes in one rank's snapshots. They are found in a thread, while training goes on."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "shardplan-deltas")
        self._stamps: Future[Stamps] | None = None

    def add(self, serial: int, before: Views | None, after: Views) -> None:
        """Start to compare two versions. Neither may change until `stamps` has returned."""
        self._stamps = self._thread.submit(_compared, self.stamps(), serial, before, after)

    def stamps(self) -> Stamps | None:
        """Wait for the comparison under way. After a failed one, the history starts again."""
        stamps = self._stamps
        return None if stamps is None or stamps.exception() else stamps.result()

    def close(self) -> None:
        self._thread.shutdown()
        self._stamps = None


def _compared(stamps: Stamps | None, serial: int, before: Views | None, after: Views) -> Stamps:
    # The names of a tied weight share one list of shards, and so one of stamps.
    numbers = {id(shards): number for number, shards in after.items()}
    if stamps is None or before is None:
        new = {n: [np.zeros(s.numel(), np.uint8) for s in after[n]] for n in numbers.values()}
        return Stamps(serial, {n: new[numbers[id(shards)]] for n, shards in after.items()})
    if serial - stamps.first > _LAST_STAMP:
        # A pull under way keeps the old arrays.
        least = np.uint8(_STAMPS_DROPPED)
        new = {
            n: [np.maximum(one, least) - least for one in stamps.of[n]] for n in numbers.values()
        }
        shifted = {n: new[numbers[id(shards)]] for n, shards in after.items()}
        stamps = Stamps(stamps.first + _STAMPS_DROPPED, shifted)
    for number in numbers.values():
        for old, now, own in zip(before[number], after[number], stamps.of[number], strict=True):
            old_bits, bits = bits_of(old), bits_of(now)
            for start in range(0, len(own), _CHUNK):
                part = slice(start, start + _CHUNK)
                own[part][np.flatnonzero(old_bits[part] != bits[part])] = serial - stamps.first
    return stamps


def bits_of(contiguous: Tensor, width: int | None = None) -> NDArray[Any]:
    """View host memory as flat elements that are equal only if their bits are."""
    width = width or contiguous.element_size()
    return as_bytes(contiguous).numpy().view(f"u{width}" if width <= 8 else f"V{width}")


def encoded(
    pieces: Sequence[tuple[Tensor, NDArray[np.uint8], StridedView]], since: int
) -> bytes | None:
    """Encode the elements of some pieces whose stamps are above `since`, or None if most are.

    Each piece is a shard, its stamps and a view of both. Positions count through all the pieces.
    """
    positions, values, elements = [], [], 0
    most = _DENSE * sum(int(np.prod(view.shape)) for _, _, view in pieces)
    for shard, stamps, view in pieces:
        is_changed = _strided(stamps, view) > since
        positions.append(np.flatnonzero(is_changed) + elements)
        if (most := most - len(positions[-1])) < 0:
            return None
        values.append(_strided(bits_of(shard), view)[is_changed])
        elements += is_changed.size
    gaps = np.diff(np.concatenate(positions), prepend=0).astype(_GAP)
    return _compressed([*_planes(gaps), *_planes(np.concatenate(values))]) if len(gaps) else b""


def _strided(flat: NDArray[Any], view: StridedView) -> NDArray[Any]:
    strides = [stride * flat.itemsize for stride in view.strides]
    return np.ndarray(view.shape, flat.dtype, flat, view.offset * flat.itemsize, strides)


def _planes(array: NDArray[Any]) -> NDArray[np.uint8]:
    """Return the first bytes of all elements, then the second, and so on."""
    return np.ascontiguousarray(array.view(np.uint8).reshape(-1, array.itemsize).T)


def _compressed(planes: Iterable[NDArray[np.uint8]]) -> bytes:
    # Each plane has its own statistics, so each starts a new block.
    stream, parts = zstandard.ZstdCompressor(level=1).compressobj(), list[bytes]()
    for plane in planes:
        parts += stream.compress(plane.data), stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
    return b"".join([*parts, stream.flush()])


def apply(delta: bytes | bytearray, bits: NDArray[Any]) -> None:
    """Write a delta into the elements that it was made for."""
    width = _GAP.itemsize + bits.itemsize
    try:
        data = zstandard.decompress(delta, max_output_size=len(bits) * width) if delta else b""
        planes = np.frombuffer(data, np.uint8).reshape(width, -1)
        gaps, values = (np.ascontiguousarray(one.T) for one in np.split(planes, [_GAP.itemsize]))
        bits[gaps.view(_GAP).cumsum()] = values.view(bits.dtype).ravel()
    except (zstandard.ZstdError, ValueError, IndexError) as error:
        raise ShardplanError(f"The publisher sent no valid delta ({error}).") from None
