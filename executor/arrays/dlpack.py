"""Adapts arrays that support DLPack, such as CuPy's, by viewing them as torch tensors."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ...ir.caches import cached
from ...ir.errors import ShardplanError
from ...ir.layout.layout import Shape
from ...ir.steps import Order
from .library import Library, StreamContext
from .torch import DeviceStream, Torch

# DLPack's device types.
_CUDA, _ROCM = 2, 10
# The CUDA array interface's numbers for the default streams. The first is torch's.
_LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2
_READ_ONLY, _IS_COPIED = 1, 2
# These libraries' arrays are immutable, but their capsules are not marked read-only.
_IMMUTABLE = ("jax", "jaxlib", "tensorflow")


class DLPack(Torch):
    """Adapts the arrays of one DLPack library, and uses that library's GPU stream if known."""

    def __init__(self, from_dlpack: Callable[[Any], Any] | None, stream: Any) -> None:
        self._from_dlpack, self._stream = from_dlpack, stream

    def accept_input(self, value: Any, what: str) -> Tensor:
        return super().accept_input(self._as_tensor(value, what, is_written=False), what)

    def accept_output(self, value: Any, what: str) -> Tensor:
        return super().accept_output(self._as_tensor(value, what, is_written=True), what)

    def _as_tensor(self, value: Any, what: str, *, is_written: bool) -> Any:
        if isinstance(value, Tensor) or not hasattr(value, "__dlpack__"):
            return value
        try:
            with self._on_the_stream():
                return torch.from_dlpack(_Checked(value, what, is_written))
        except (BufferError, RuntimeError, TypeError) as error:
            raise ShardplanError(
                f"{what} is a {type(value).__name__} that DLPack cannot share ({error}); "
                "pass a plain array of a dtype that torch has."
            ) from error

    def empty(self, shape: Shape, dtype: str, device: Any, order: Order = "C") -> Tensor:
        with self._on_the_stream():  # torch's allocator ties a block to a stream
            return super().empty(shape, dtype, device, order)

    def for_the_caller(self, array: Tensor) -> Any:
        if self._from_dlpack is None:
            return array
        # torch exports only from its current device.
        with torch.cuda.device_of(array), self._on_the_stream():
            is_per_thread = getattr(self._stream, "cuda_stream", None) == _PER_THREAD_STREAM
            converted = self._from_dlpack(_Unordered(array) if is_per_thread else array)
        # By default, JAX silently narrows 64-bit dtypes to 32 bits.
        width = getattr(getattr(converted, "dtype", None), "itemsize", array.itemsize)
        return converted if width == array.itemsize else array

    def context(
        self, device: Any, shards: Sequence[Any] = (), inputs: int = 0, side: Any = None
    ) -> StreamContext:
        if device.type == "cpu":
            return super().context(device)
        return DeviceStream(device, shards, inputs, side, self._on_the_stream)

    def _on_the_stream(self) -> AbstractContextManager[object]:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)


class _Unordered:
    """Exports a tensor with no stream synchronization, as torch cannot name per-thread streams."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self.__dlpack_device__ = tensor, tensor.__dlpack_device__

    def __dlpack__(self, **options: Any) -> Any:
        options["stream"] = -1  # DLPack's value for "do not synchronize"
        return self._tensor.__dlpack__(**options)


def library_for(value: Any) -> Library:
    """Return the adapter for an array's library and that library's current stream."""
    if hasattr(value, "__array_namespace__"):
        namespace = value.__array_namespace__()
    else:
        namespace = sys.modules.get(_package_of(value))
    kind, index = value.__dlpack_device__()
    stream = None
    if kind in (_CUDA, _ROCM):
        stream = getattr(value, "__cuda_array_interface__", {}).get("stream")
    return _library(getattr(namespace, "from_dlpack", None), index, stream)


@cached(64)
def _library(from_dlpack: Callable[[Any], Any] | None, index: int, stream: int | None) -> Library:
    if stream is None:
        return DLPack(from_dlpack, None)
    if stream == _LEGACY_STREAM:
        return DLPack(from_dlpack, torch.cuda.default_stream(index))
    return DLPack(from_dlpack, torch.cuda.ExternalStream(stream, index))


def _package_of(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


class _Tensor(ctypes.Structure):
    """The start of dlpack.h's DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint8 * 4),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
    )


class _Versioned(ctypes.Structure):
    """The start of dlpack.h's DLManagedTensorVersioned."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_CAPSULE = ctypes.py_object, ctypes.c_char_p
_has_name = ctypes.PYFUNCTYPE(ctypes.c_int, *_CAPSULE)(("PyCapsule_IsValid", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, *_CAPSULE)(("PyCapsule_GetPointer", ctypes.pythonapi))


class _Checked:
    """Checks a DLPack capsule before torch reads it.

    torch would abort on a negative stride, and ignore the read-only flag.
    """

    def __init__(self, value: Any, what: str, is_written: bool) -> None:
        self._value, self._what, self._is_written = value, what, is_written
        self.__dlpack_device__ = value.__dlpack_device__

    def __dlpack__(self, **options: Any) -> Any:
        capsule, flags = self._value.__dlpack__(**options), 0
        if _has_name(capsule, b"dltensor_versioned"):
            managed = _Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))
            tensor, flags = managed.tensor, managed.flags
        else:
            tensor = _Tensor.from_address(_pointer(capsule, b"dltensor"))
        if tensor.strides and min(tensor.strides[: tensor.ndim], default=0) < 0:
            raise ShardplanError(
                f"{self._what} has a negative stride, which torch cannot view; pass a copy."
            )
        is_fixed = flags & (_READ_ONLY | _IS_COPIED) or _package_of(self._value) in _IMMUTABLE
        if self._is_written and is_fixed and all(tensor.shape[: tensor.ndim]):
            raise ShardplanError(f"{self._what} is read-only; pass an array that can be written.")
        return capsule
