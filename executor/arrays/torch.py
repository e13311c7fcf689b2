"""The implementation of the array library interface for torch, on any device."""

import ctypes
import mmap
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, cached_property, partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...ir.caches import cached
from ...ir.dtypes import DTYPES, Reduction
from ...ir.errors import ShardplanError
from ...ir.layout.layout import Shape
from ...ir.steps import Order
from ..lowering.aliasing import Extent
from ..lowering.program import Allocation, IndexedCopy, View
from ..torch_private import increment_versions, inference_mode, storage_at
from .library import SIGNATURES, Library, Metadata, StreamContext, Work, dtype_name
from .numpy import Array, Numpy, carrier_dtype, flat_memory
from .numpy_kernels import indexed_copy
from .torch_kernels import copies_on_device, divide, in_one_call

TORCH_OPS: dict[Reduction, Callable[..., Tensor]] = {
    "sum": torch.add,
    "product": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}
# NumPy lacks torch's narrow floats, so arrays are converted as integers of the same width.
_SAME_WIDTH = {1: "uint8", 2: "int16", 4: "int32", 8: "int64", 16: "complex128"}
_HOST = torch.device("cpu")
_IS_CPU = attrgetter("is_cpu")
_LARGE_BYTES = 2**22
_HUGE_PAGE_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)


def is_capturing(device: torch.device) -> bool:
    """Tell whether the current stream of a device is being captured into a graph."""
    ask = getattr(torch.get_device_module(device), "is_current_stream_capturing", None)
    return bool(ask and ask())


class DeviceStream(StreamContext):
    """Keeps a run on one stream of a device, and orders it with the caller's streams.

    The run uses the `side` stream if one is given, and otherwise the current one. For arrays of a
    library other than torch, `as_the_caller` makes that library's stream current.
    """

    is_on_the_host = False

    def __init__(
        self,
        device: torch.device,
        shards: Sequence[Tensor],
        inputs: int,
        side: Any = None,
        as_the_caller: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self._device, self._streams = device, torch.get_device_module(device)
        self._outputs, self._as_the_caller = shards[inputs:], as_the_caller
        self._reads_the_host = any(map(_IS_CPU, shards))
        self._is_on_the_side = side is not None
        self._end: Any = None
        self._waiting: set[Any] = set()
        is_torchs = side is None and as_the_caller is nullcontext
        self._is_current = is_torchs and self._streams.current_device() == device.index
        if side is not None:
            side.wait_stream(self._callers_stream[0])
            self.stream = side
            for shard in shards:
                if not shard.is_cpu:
                    shard.record_stream(side)  # the caller may drop it before the run has ended

    @cached_property
    def _callers_stream(self) -> tuple[Any, bool]:
        """The caller's stream, and whether it is being captured. Most blocking runs never ask."""
        with self._as_the_caller():
            return self._streams.current_stream(self._device), is_capturing(self._device)

    @cached_property
    def stream(self) -> Any:  # type: ignore[override]
        return self._callers_stream[0]

    @property
    def can_pool(self) -> bool:  # type: ignore[override]
        # A captured graph replays its addresses, so its scratch must come from its own pool.
        return not self._callers_stream[1]

    def entered(self) -> AbstractContextManager[object]:
        # Switching the device and the stream takes longer than a launch, so avoid it if possible.
        return inference_mode(True) if self._is_current else self._made_current()

    @contextmanager
    def _made_current(self) -> Iterator[None]:
        streams = self._streams
        with streams.device(self._device), streams.stream(self.stream), torch.inference_mode():
            yield

    def mark_end(self) -> None:
        if self._is_on_the_side:
            self._end = self.stream.record_event()

    def hand_over(self) -> None:
        if self._reads_the_host:
            # Uploads from pinned memory are asynchronous, and the caller may now change it.
            (self._end if self._is_on_the_side else self.stream).synchronize()
            self._reads_the_host = False
        if not self._is_on_the_side:
            return
        with self._as_the_caller():
            current = self._streams.current_stream(self._device)
            crosses_a_capture = is_capturing(self._device) == self.can_pool
        # An event cannot be waited for across a graph's capture. Once a stream has waited for the
        # run, the capture's own start, or the graph's replay, orders the rest.
        if current not in self._waiting and not (crosses_a_capture and self._waiting):
            self._waiting.add(current)
            current.wait_event(self._end)
            for shard in self._outputs:
                shard.record_stream(current)


class _OnTheHost(StreamContext):
    entered = staticmethod(partial(inference_mode, True))


_ON_THE_HOST = _OnTheHost()


@cached(256)
def torch_dtype(name: str) -> torch.dtype:
    if not hasattr(torch, name):
        raise ShardplanError(
            f"This needs torch, which has no dtype {name}; view the array as integers."
        )
    dtype: torch.dtype = getattr(torch, name)
    return dtype


class Torch:
    """Does a run's local work with torch."""

    def accept_input(self, value: Any, what: str) -> Tensor:
        tensor = _plain(value, what)
        return (
            tensor.resolve_conj().resolve_neg() if tensor.is_conj() or tensor.is_neg() else tensor
        )

    def accept_output(self, value: Any, what: str) -> Tensor:
        tensor = _plain(value, what)
        if tensor.is_conj() or tensor.is_neg():
            raise ShardplanError(
                f"{what} is a conjugated or negated view, which cannot take raw bytes; "
                "pass a plain tensor."
            )
        return tensor

    def metadata(self, array: Tensor) -> Metadata:
        return array.shape, array.stride(), array.dtype, array.device

    address = staticmethod(Tensor.data_ptr)

    def empty(self, shape: Shape, dtype: str, device: Any, order: Order = "C") -> Tensor:
        if order == "C":
            tensor = torch.empty(shape, dtype=torch_dtype(dtype), device=device)
        else:
            dims = tuple(reversed(range(len(shape))))
            tensor = torch.empty_permuted(shape, dims, dtype=torch_dtype(dtype), device=device)
        if tensor.nbytes >= _LARGE_BYTES and tensor.is_cpu:
            _prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
        return tensor

    def for_the_caller(self, array: Tensor) -> Any:
        return array

    # A receive into a tensor would not increment its version counter.
    mark_written = staticmethod(increment_versions)

    def aliases(self, arrays: list[Tensor]) -> list[Tensor]:
        return [array.detach() for array in arrays]

    def to_numpy(self, array: Tensor) -> Array:
        raw: Array = array.view(torch_dtype(_SAME_WIDTH[array.element_size()])).numpy()
        return raw.view(carrier_dtype(dtype_name(array.dtype)))

    def cast_numpy(self, target: Array, source: Array) -> None:
        if min(target.strides + source.strides, default=0) >= 0:
            _from_numpy(target).copy_(_from_numpy(source))
            return
        # torch has no negative strides, so NumPy passes the data through a small buffer.
        flags: Any = [["writeonly", "contig"], ["readonly", "contig"]]
        with np.nditer([target, source], ["external_loop", "buffered"], flags) as parts:
            for to, part in parts:
                _from_numpy(to).copy_(_from_numpy(part))

    def from_bytes(self, data: bytes, device: Any) -> Tensor:
        # An upload from pageable memory has read it all when it returns, so it needs no sync.
        return torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device, non_blocking=True)

    def to_bytes(self, array: Tensor) -> bytes:
        return array.cpu().numpy().tobytes()

    def serving(self, caller: Library) -> Library:
        return caller if isinstance(caller, Torch) else _ON_NUMPY_ARRAYS

    def adopt(self, shards: list[Any], caller: Library) -> list[Tensor]:
        return shards

    def new_stream(self, device: torch.device) -> Any:
        return None if device.type == "cpu" else torch.get_device_module(device).Stream(device)

    def context(
        self, device: Any, shards: Sequence[Any] = (), inputs: int = 0, side: Any = None
    ) -> StreamContext:
        is_host = device == _HOST or device.type == "cpu"
        return _ON_THE_HOST if is_host else DeviceStream(device, shards, inputs, side)

    def allocation(self, scratch: Tensor, allocation: Allocation) -> Tensor:
        start, stop, dtype = allocation
        return scratch[start:stop].view(torch_dtype(dtype.name))

    def view(self, memory: Tensor, view: View) -> Tensor:
        _, offset, shape, strides, ranges = view
        if ranges:
            return memory
        if offset:
            return memory.as_strided(shape, strides, memory.storage_offset() + offset)
        return memory.as_strided(shape, strides)

    def unowned(self, memories: list[Tensor]) -> list[Tensor] | None:
        # The allocator of pinned memory must be told of an upload, through a tensor that owns it.
        has_uploads = len(set(map(_IS_CPU, memories))) > 1
        if storage_at is None or has_uploads or memories[0].is_meta:
            return None
        return list(map(_unowned, memories))

    def copies(self, targets: list[Tensor], sources: list[Tensor]) -> list[Work]:
        if targets[0].is_cpu:
            return [in_one_call(targets, sources)]
        return copies_on_device(targets, sources)

    def indexed_copy(self, target: Tensor, source: Tensor, copy: IndexedCopy) -> Work | None:
        """Decline, since on a GPU torch's indexing would need indices as large as the data."""
        return None

    def fill(self, target: Tensor, value: float) -> None:
        target.fill_(value)

    def scale(self, target: Tensor, source: Tensor, by: float, divides: bool) -> None:
        source = uploaded(source, target.device)
        if divides:
            divide(source, by, out=target)
        else:
            torch.mul(source, float(by), out=target)

    def combine(self, target: Tensor, left: Tensor, right: Tensor, op: Reduction) -> None:
        if not target.is_cpu:
            left, right = uploaded(left, target.device), uploaded(right, target.device)
        TORCH_OPS[op](left, right, out=target)


def _unowned(tensor: Tensor) -> Tensor:
    """View a tensor without keeping it alive. Use the view only while the memory is valid."""
    assert storage_at is not None
    owner = tensor.untyped_storage()
    storage = storage_at(owner.data_ptr(), tensor.device, owner.nbytes())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def uploaded(piece: Tensor, device: torch.device) -> Tensor:
    """Copy a piece to the run's device if it is in host memory, as inputs may be."""
    return piece.to(device, non_blocking=True) if piece.is_cpu else piece


class _OnNumpyArrays(Torch):
    """Runs a program on NumPy arrays, for a transport that moves torch tensors.

    Views with negative strides, which torch lacks, are handled by NumPy. An array whose dtype torch
    lacks becomes a 2-D tensor with a row of bytes for each element.
    """

    def __init__(self) -> None:
        self._numpy = Numpy(self)

    def adopt(self, shards: list[Any], caller: Library) -> list[Tensor]:
        return [_from_numpy(_in_a_dtype_of_torch(flat_memory(shard))) for shard in shards]

    def allocation(self, scratch: Tensor, allocation: Allocation) -> Tensor:
        start, stop, dtype = allocation
        if dtype.kind == "bytes":
            return scratch[start:stop].view((stop - start) // dtype.size, dtype.size)
        return super().allocation(scratch, allocation)

    def view(self, memory: Tensor, view: View) -> Any:
        if view.ranges:
            return memory
        if memory.dim() == 2:
            width, memory = memory.shape[1], memory.view(-1)
            strides = (*(stride * width for stride in view.strides), 1)
            view = View(view.memory, view.offset * width, (*view.shape, width), strides)
        if min(view.strides, default=0) < 0:
            return self._numpy.view(self.to_numpy(memory), view)
        return super().view(memory, view)

    def _as_numpy(self, *views: Any) -> list[Array] | None:
        """Convert all views to NumPy if any is a NumPy array, and otherwise return None."""
        if all(isinstance(view, Tensor) for view in views):
            return None
        return [self.to_numpy(view) if isinstance(view, Tensor) else view for view in views]

    def copies(self, targets: list[Any], sources: list[Any]) -> list[Work]:
        works: list[Work] = []
        for target, source in zip(targets, sources, strict=True):
            if arrays := self._as_numpy(target, source):
                works += self._numpy.copies(arrays[:1], arrays[1:])
            else:
                works.append(in_one_call([target], [source]))
        return works

    def indexed_copy(self, target: Tensor, source: Tensor, copy: IndexedCopy) -> Work | None:
        """Index even for few pieces, as a copy by torch takes longer than one by NumPy."""
        if target.dim() == 2:
            return None
        return indexed_copy(self.to_numpy(target), self.to_numpy(source), copy)

    def fill(self, target: Any, value: float) -> None:
        if arrays := self._as_numpy(target):
            self._numpy.fill(arrays[0], value)
        else:
            super().fill(target, value)

    def scale(self, target: Any, source: Any, by: float, divides: bool) -> None:
        if arrays := self._as_numpy(target, source):
            self._numpy.scale(arrays[0], arrays[1], by, divides)
        else:
            super().scale(target, source, by, divides)

    def combine(self, target: Any, left: Any, right: Any, op: Reduction) -> None:
        if arrays := self._as_numpy(target, left, right):
            self._numpy.combine(arrays[0], arrays[1], arrays[2], op)
        else:
            super().combine(target, left, right, op)


def _signature(tensor: Tensor) -> Hashable:
    dtype = tensor.dtype
    if tensor.requires_grad or tensor.is_neg() or (dtype.is_complex and tensor.is_conj()):
        return None
    try:
        address, stored = tensor.data_ptr(), tensor.untyped_storage().nbytes()
        offset = tensor.storage_offset()
        return address, stored, offset, tensor.shape, tensor.stride(), dtype, tensor.device
    except RuntimeError:  # a sparse tensor has no storage, and a nested one no shape
        return None


TORCH: Library = Torch()
SIGNATURES[Tensor] = _signature
_ON_NUMPY_ARRAYS = _OnNumpyArrays()


def _plain(value: Any, what: str) -> Tensor:
    is_bare = type(value) is Tensor
    if not is_bare:
        if hasattr(value, "trigger_wait"):  # what DTensor.to_local() may return
            value = value.trigger_wait()
        if not isinstance(value, Tensor):
            raise ShardplanError(
                f"{what} is a {type(value).__name__}, not a torch tensor; "
                "pass one kind of array in a call."
            )
        if type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise ShardplanError(
                f"{what} is a {type(value).__name__}, which wraps its data; "
                "pass the plain local tensor, as from to_local()."
            )
    if value.layout is not torch.strided or value.is_nested:
        raise ShardplanError(f"{what} is sparse or nested, not strided; make it dense first.")
    if (stored := value.untyped_storage().nbytes()) < _storage_needed(value):
        raise ShardplanError(
            f"{what} has had its storage {'shrunk' if stored else 'freed'}; allocate it again "
            "first. If FSDP2 has unsharded it, call reshard() and list the parameters again."
        )
    plain: Tensor = value if is_bare and not value.requires_grad else value.detach()
    return plain


def _storage_needed(tensor: Tensor) -> int:
    """Count the bytes from the start of a tensor's storage to the end of its last element."""
    if not (size := tensor.nbytes):
        return 0
    width = tensor.element_size()
    start = int(tensor.storage_offset()) * width
    if tensor.is_contiguous():
        return start + size
    return Extent(start, tensor.shape, tensor.stride(), width).stop


def _prefer_huge_pages(address: int, size: int) -> None:
    """Ask Linux for huge pages, as NumPy does. Filling new memory then takes a quarter as long."""
    if _HUGE_PAGE_ADVICE is not None:
        skipped = -address % mmap.PAGESIZE
        _libc().madvise(
            ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped), _HUGE_PAGE_ADVICE
        )


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _in_a_dtype_of_torch(flat: Array) -> Array:
    if dtype_name(flat.dtype) in DTYPES:
        return flat
    return flat.view(np.uint8).reshape(len(flat), flat.itemsize)


def _from_numpy(array: Array) -> Tensor:
    # torch warns of a read-only array, but only outputs are written.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        raw = torch.from_numpy(array.view(np.dtype(_SAME_WIDTH[array.itemsize])))
    return raw.view(torch_dtype(dtype_name(array.dtype)))
