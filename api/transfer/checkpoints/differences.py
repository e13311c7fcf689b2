"""Compares two checkpoints of any formats, a few MiB at a time."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...executor.readers.reader import as_bytes
from ...ir.dtypes import DTYPES
from ..catalog import Checkpoint
from ..values import decoded, pickled
from .ranges import FileRanges, in_steps

_AT_ONCE = 2**19


class Difference(NamedTuple):
    """How one name differs. `kind` is missing, shape, dtype, values or plain value.

    `first` and `second` are what each checkpoint has of that kind. The rest compare elements.
    """

    name: str
    kind: str
    first: Any = None
    second: Any = None
    elements: int | None = None
    differing: int | None = None
    largest: float | None = None
    """The largest absolute difference, which is infinite where only one side is a number."""


def differences(
    first: Checkpoint, second: Checkpoint, on_progress: Callable[[int, int], None]
) -> list[Difference]:
    """List the names that differ, in the order of the first checkpoint and then the second."""
    files, found = (FileRanges(first), FileRanges(second)), []
    names, done = [*{**first.catalog, **second.catalog}], 0
    sizes = {n: math.prod(one.shape) * DTYPES[one.dtype].size for n, one in first.catalog.items()}
    total = sum(sizes.values())
    for name in names:
        one, other = first.catalog.get(name), second.catalog.get(name)
        if one is None or other is None:
            found.append(Difference(name, "missing", one is not None, other is not None))
        elif one.is_value or other.is_value:
            left, right = (
                decoded(own.whole(name).tolist()) if info.is_value else ...
                for own, info in zip(files, (one, other), strict=True)
            )
            if ... in (left, right) or pickled(left) != pickled(right):
                shown = ["a tensor" if value is ... else repr(value) for value in (left, right)]
                found.append(Difference(name, "plain value", shown[0], shown[1]))
        elif one.shape != other.shape:
            found.append(Difference(name, "shape", one.shape, other.shape))
        else:
            count, differing, largest = math.prod(one.shape), 0, 0.0
            for span in in_steps(0, count, _AT_ONCE):
                more, gap = _compared(*(own.read(name, *span) for own in files))
                differing, largest = differing + more, max(largest, gap)
            if differing or one.dtype != other.dtype:
                kind = "values" if one.dtype == other.dtype else "dtype"
                found.append(
                    Difference(name, kind, one.dtype, other.dtype, count, differing, largest)
                )
        on_progress(done := done + sizes.get(name, 0), total)
    return found


def _compared(left: Tensor, right: Tensor) -> tuple[int, float]:
    """Count the elements that differ, in their bits if the dtype is the same, and find the most."""
    is_alike = left.dtype == right.dtype
    if is_alike and as_bytes(left).equal(as_bytes(right)):
        return 0, 0.0
    wide = torch.complex128 if left.is_complex() or right.is_complex() else torch.float64
    one, other = left.to(wide), right.to(wide)
    is_same = (one == other) | (one.isnan() & other.isnan())
    gaps = (one - other).abs().nan_to_num(math.inf, math.inf).masked_fill(is_same, 0)
    if is_alike:
        is_same = (as_bytes(left) == as_bytes(right)).view(len(left), -1).all(1)
    return int((~is_same).sum()), float(gaps.max())
