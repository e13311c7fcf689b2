"""Copies and divides on a GPU in few kernel launches, with results identical to the host's."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..torch_private import foreach_copy
from .library import Work

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_WIDEST = max(_INTEGERS)
# The dtypes between which torch's fused copy casts.
_FUSED_CASTS = frozenset(
    {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64}
)


def copies_on_device(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> list[Work]:
    """Return the launches that copy each source to its target. A source may be in host memory.

    Contiguous pairs go into fused copies. Strided pairs are copied separately, since a single one
    would make torch give up fusing the whole list.
    """
    launches: list[Work] = []
    fused: dict[object, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for target, source in zip(targets, sources, strict=True):
        to, of = target.dtype, source.dtype
        is_flat = target.is_contiguous() and source.is_contiguous()
        if source.is_cpu:
            launches.append(partial(target.copy_, source, non_blocking=True))
            continue
        if to is of:
            target, source = _as_integers(target, source)
        if is_flat and (to is of or (to in _FUSED_CASTS and of in _FUSED_CASTS)):
            group = fused[target.dtype, source.dtype]
            group[0].append(target)
            group[1].append(source)
        else:
            launches.append(partial(target.copy_, source))
    return launches + [in_one_call(*group) for group in fused.values()]


def in_one_call(targets: list[Tensor], sources: list[Tensor]) -> Work:
    """Return a function that makes all these copies in a single call of torch."""
    if len(targets) == 1:
        return partial(targets[0].copy_, sources[0])
    return partial(foreach_copy, targets, sources)


def _as_integers(target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    """View both sides of a copy as the widest integers that their alignment allows.

    Wider elements are faster, as CUDA does not vectorise a strided copy and a fused launch takes a
    fixed number of elements. The fused copy would also pass 16-bit floats through float32, which
    changes their NaNs.
    """
    width = _WIDEST
    for view in (target, source):
        *outer, inner = view.stride() or (0,)
        elements = math.gcd(view.shape[-1], view.storage_offset(), *outer) if inner == 1 else 1
        width = math.gcd(width, elements * view.itemsize, view.data_ptr())
    if width < target.itemsize:
        return target, source
    return target.view(_INTEGERS[width]), source.view(_INTEGERS[width])


def divide(tensor: Tensor, divisor: float, out: Tensor | None = None) -> Tensor:
    """Divide by a number with one rounding. Without `out`, 16-bit floats may give float32.

    CUDA multiplies by the reciprocal of a Python number, which is exact only for a power of two.
    """
    if tensor.is_cpu or math.frexp(divisor)[0] == 0.5:
        return torch.div(tensor, float(divisor), out=out)
    # A divisor with no dims would be rounded to the tensor's dtype.
    wide = torch.promote_types(tensor.dtype, torch.float32)
    return torch.div(tensor, tensor.new_full((1,) * tensor.dim(), divisor, dtype=wide), out=out)
