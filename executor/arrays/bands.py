"""Does many narrow copies from one array band by band, so that memory is read in order.

Strip by strip, each row of each strip would miss the cache, which takes up to three times as long.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from numpy.typing import NDArray

Pair = tuple[NDArray[Any], NDArray[Any]]

FEW_STRIPS = 3
# A CPU follows only about this many rows at once.
_ROWS_IN_A_BAND = 32
_NARROW_BYTES, _LONG_ROW_BYTES, _CACHED_BYTES = 2**11, 2**11, 2**20


def in_bands(pairs: Iterable[Pair]) -> Iterator[Pair]:
    """Yield copies that together do those of `pairs`, each as its target and source."""
    strips: dict[int, list[Pair]] = defaultdict(list)
    for pair in pairs:
        # A piece of several blocks has a dim for those before its rows.
        leading = pair[0].shape[:-1] or (1,)
        dim = leading.index(rows := max(leading))
        target, source = (view.swapaxes(0, dim) for view in pair) if dim else pair
        if rows > 2 * _ROWS_IN_A_BAND and target.nbytes <= rows * _NARROW_BYTES:
            step = max(abs(target.strides[0]), abs(source.strides[0]))
            if step >= _LONG_ROW_BYTES and step * rows > _CACHED_BYTES:
                strips[rows].append((target, source))
                continue
        yield pair
    for rows, alike in strips.items():
        height = _ROWS_IN_A_BAND if len(alike) > FEW_STRIPS else rows
        for top in range(0, rows, height):
            band = slice(top, top + height)
            for target, source in alike:
                yield target[band], source[band]
