"""Checks the torch tensors that a caller passes."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ..ir.errors import ShardplanError
from .arguments import listed


def accept_input(value: Any, what: str) -> torch.Tensor:
    return _plain(value, what).resolve_conj().resolve_neg()


def accept_output(value: Any, what: str) -> torch.Tensor:
    tensor = _plain(value, what)
    if tensor.is_conj() or tensor.is_neg():
        raise ShardplanError(
            f"{what} is a conjugated or negated view, which cannot take raw bytes; "
            "pass a plain tensor."
        )
    reach = 1
    for stride, extent in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if extent > 1 and stride < reach and tensor.numel():
            raise ShardplanError(
                f"{what} has strides {tensor.stride()}, so its elements may share memory; "
                "pass a tensor that is not expanded."
            )
        reach += (extent - 1) * stride
    return tensor


def _plain(value: Any, what: str) -> torch.Tensor:
    if hasattr(value, "trigger_wait"):  # what DTensor.to_local() may return
        value = value.trigger_wait()
    if not isinstance(value, torch.Tensor):
        raise ShardplanError(
            f"{what} is a {type(value).__name__}, not a torch tensor; convert it, "
            "or use simulate() for NumPy arrays."
        )
    if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise ShardplanError(
            f"{what} is a {type(value).__name__}, which wraps its data; "
            "pass the plain local tensor, as from to_local()."
        )
    if value.layout != torch.strided or value.is_nested:
        raise ShardplanError(f"{what} is sparse or nested, not strided; make it dense first.")
    return value.detach()


def check_apart(inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], what: str) -> None:
    spans = [(*_extent(tensor), n) for n, tensor in enumerate((*outputs, *inputs))]
    tensors = (*outputs, *inputs)
    open_spans: list[tuple[int, int]] = []
    for start, stop, number in sorted(spans):
        open_spans = [(end, other) for end, other in open_spans if end > start]
        for _, other in open_spans:
            if min(number, other) < len(outputs) and _share_memory(tensors[number], tensors[other]):
                whose = (
                    "another of its shards" if max(number, other) < len(outputs) else "the input"
                )
                raise ShardplanError(
                    f"{what} lies in the same memory as {whose}, which it would overwrite; "
                    "pass a separate tensor."
                )
        open_spans.append((stop, number))


def _share_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two views share a byte. NumPy decides this from addresses, without reading them."""

    def addresses(tensor: torch.Tensor) -> Any:
        size = tensor.element_size()
        interface = {
            "version": 3,
            "data": (tensor.data_ptr(), True),
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * size for stride in tensor.stride()),
            "typestr": f"|V{size}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    return bool(a.numel() and b.numel()) and np.shares_memory(addresses(a), addresses(b))


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    size = (last + 1) * tensor.element_size() if tensor.numel() else 0
    return tensor.data_ptr(), tensor.data_ptr() + size


def device_of(rank: int, *given: Any) -> torch.device | None:
    """The one device of the tensors, or lists of them, among `given`."""
    values = (value for one in given for value in listed(one))
    devices = {value.device for value in values if isinstance(value, torch.Tensor)}
    if len(devices) > 1:
        raise ShardplanError(
            f"Rank {rank}'s tensors are on {' and '.join(sorted(map(str, devices)))}, "
            "but a run uses one device; move them together."
        )
    return next(iter(devices), None)
