"""torch tensors from a caller, and their way to and from NumPy."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...ir.errors import ShardplanError
from ..arguments import Outline, dtype_name
from ..program import Shape
from .ndarrays import Array, carrier_dtype
from .pages import LARGE_BYTES, prefer_huge_pages

# NumPy and torch share no narrow floats, so those cross over as integers of their width.
_SAME_WIDTH = {1: "uint8", 2: "int16", 4: "int32", 8: "int64", 16: "complex128"}


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def accept_input(value: Any, what: str) -> torch.Tensor:
    tensor = _plain(value, what)
    return tensor.resolve_conj().resolve_neg() if tensor.is_conj() or tensor.is_neg() else tensor


def accept_output(value: Any, what: str) -> torch.Tensor:
    tensor = _plain(value, what)
    if tensor.is_conj() or tensor.is_neg():
        raise ShardplanError(
            f"{what} is a conjugated or negated view, which cannot take raw bytes; "
            "pass a plain tensor."
        )
    return tensor


def _plain(value: Any, what: str) -> torch.Tensor:
    is_bare = type(value) is torch.Tensor
    if not is_bare:
        if hasattr(value, "trigger_wait"):  # what DTensor.to_local() may return
            value = value.trigger_wait()
        if not isinstance(value, torch.Tensor):
            raise ShardplanError(
                f"{what} is a {type(value).__name__}, not a torch tensor; "
                "pass one kind of array in a call."
            )
        if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise ShardplanError(
                f"{what} is a {type(value).__name__}, which wraps its data; "
                "pass the plain local tensor, as from to_local()."
            )
    if value.layout != torch.strided or value.is_nested:
        raise ShardplanError(f"{what} is sparse or nested, not strided; make it dense first.")
    if value.numel() and not value.untyped_storage().nbytes():
        raise ShardplanError(f"{what} has had its storage freed; allocate it again first.")
    plain: torch.Tensor = value if is_bare and not value.requires_grad else value.detach()
    return plain


def empty(shape: Shape, dtype: str, device: Any) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=torch_dtype(dtype), device=device)
    if tensor.nbytes >= LARGE_BYTES and tensor.is_cpu:
        prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def outline(array: torch.Tensor) -> Outline:
    return array.shape, array.stride(), array.dtype, array.device


address = torch.Tensor.data_ptr


def mark_written(arrays: Sequence[torch.Tensor]) -> None:
    """Bytes that arrive straight from a peer would not count as a change otherwise."""
    torch.autograd.graph.increment_version(arrays)


def to_numpy(array: torch.Tensor) -> Array:
    raw: Array = array.view(torch_dtype(_SAME_WIDTH[array.element_size()])).numpy()
    return raw.view(carrier_dtype(dtype_name(array.dtype)))


def from_numpy(array: Array) -> torch.Tensor:
    # torch warns of a read-only array, but only outputs are written.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        raw = torch.from_numpy(array.view(np.dtype(_SAME_WIDTH[array.itemsize])))
    return raw.view(torch_dtype(dtype_name(array.dtype)))


def cast(target: Array, source: Array) -> None:
    from_numpy(target).copy_(from_numpy(source))
