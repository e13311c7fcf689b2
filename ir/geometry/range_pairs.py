"""Counts the indices that pairs of strided ranges share, without visiting each of their blocks.

A range is a row (set, start, length, blocks, stride), as `Partition.ranges` has them.
"""

import numpy as np

from ..limits import MAX_PAIRS, at_most
from .columns import Ints, firsts, ints, key, label, spread, total

# Pairs of ranges are processed in batches of this size, to bound temporary memory.
_PAIRS_AT_ONCE = 2**18
# Below this, the product of two remainders fits in 64 bits.
_SHORT_CYCLE = 2**31


def stops_of(ranges: Ints) -> Ints:
    return ranges[:, 1] + (ranges[:, 3] - 1) * ranges[:, 4] + ranges[:, 2]


def shared_indices(a: Ints, a_rows: Ints, b: Ints, b_rows: Ints) -> Ints:
    """Return the size of the intersection of each pair of ranges (a[a_rows[i]], b[b_rows[i]]).

    A range is a row (set, start, length, blocks, stride), as in `Partition.ranges`.
    """
    shared, work = np.zeros(len(a_rows), np.int64), 0
    for start in range(0, len(a_rows), _PAIRS_AT_ONCE):
        some = slice(start, start + _PAIRS_AT_ONCE)
        left, right = a[a_rows[some]], b[b_rows[some]]
        swaps = (left[:, 3] > right[:, 3])[:, None]
        few, many = np.where(swaps, right, left), np.where(swaps, left, right)
        divisor = np.gcd(few[:, 4], many[:, 4])
        offsets = (few[:, 2] + many[:, 2]) // divisor + 1
        by_offset = (offsets < few[:, 3]) & (many[:, 4] // divisor < _SHORT_CYCLE)
        work += int(np.where(by_offset, offsets, few[:, 3] - 1).sum())
        what = "The number of runs in which two strided layouts meet"
        at_most(work, MAX_PAIRS, what, "use block sizes or split factors with a common divisor")
        for chosen, count in ((by_offset, _offset_by_offset), (~by_offset, _block_by_block)):
            if chosen.any():
                shared[some][chosen] = count(few[chosen], many[chosen])
    return shared


def _block_by_block(few: Ints, many: Ints) -> Ints:
    """Count the shared indices by visiting each block of the range with fewer blocks."""
    pairs, block = spread(np.zeros(len(few), np.int64), few[:, 3])
    _, first, length, blocks, stride = many[pairs].T

    def below(bound: Ints) -> Ints:
        whole, rest = np.divmod(np.maximum(bound - first, 0), stride)
        return ints(np.minimum(whole * length + np.minimum(rest, length), blocks * length))

    start = few[pairs, 1] + block * few[pairs, 4]
    return total(pairs, below(start + few[pairs, 2]) - below(start), len(few))


def _offset_by_offset(a: Ints, b: Ints) -> Ints:
    """Count the shared indices without visiting blocks, by the Chinese remainder theorem.

    A block of `a` can overlap a block of `b` at only a few offsets. For each offset, the blocks k
    of `a` that do so have a single remainder modulo `cycle`, so they can be counted directly.
    """
    divisor, apart = np.gcd(a[:, 4], b[:, 4]), a[:, 1] - b[:, 1]
    step, cycle = a[:, 4] // divisor, b[:, 4] // divisor
    group = label(key(step, cycle))
    first_of = firsts(group)
    inverse = ints(
        list(map(pow, step[first_of].tolist(), [-1] * len(first_of), cycle[first_of].tolist()))
    )

    # The offset is apart + shift * divisor, and lies between the two blocks' lengths.
    pairs, shift = spread((-a[:, 2] - apart) // divisor + 1, -((apart - b[:, 2]) // divisor))
    offset, step, cycle = apart[pairs] + shift * divisor[pairs], step[pairs], cycle[pairs]
    remainder = shift % cycle * inverse[group[pairs]] % cycle
    # The block of `b` is (k * step - shift) / cycle, and must be one that `b` has.
    first = np.maximum(-(-shift // step), 0)
    last = np.minimum(((b[pairs, 3] - 1) * cycle + shift) // step, a[pairs, 3] - 1)
    blocks = np.maximum((last - remainder) // cycle - (first - 1 - remainder) // cycle, 0)
    length = np.minimum(offset + a[pairs, 2], b[pairs, 2]) - np.maximum(offset, 0)
    return total(pairs, blocks * length, len(a))
