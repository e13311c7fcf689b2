"""The implementation of the array library interface for NumPy."""

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from ctypes import c_size_t
from functools import partial
from importlib import import_module
from operator import attrgetter, setitem
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from ...ir.caches import cached
from ...ir.dtypes import DTYPES, Reduction, read_numpy_dtype
from ...ir.errors import ShardplanError
from ...ir.layout.layout import Shape
from ...ir.steps import Order
from ..lowering.program import Allocation, IndexedCopy, View
from .library import SIGNATURES, Library, Metadata, StreamContext, Work
from .numpy_kernels import FEW_STRIPS, SMALL_STRIP_BYTES, has_many_pieces, in_bands, indexed_copy

Array = NDArray[Any]

_BYTES = attrgetter("nbytes")
_HEADER_BYTES = object.__basicsize__
_UFUNCS: dict[Reduction, np.ufunc] = {
    "sum": np.add,
    "product": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


class _OnTheHost(StreamContext):
    def entered(self) -> AbstractContextManager[object]:
        return _AS_IT_IS


_AS_IT_IS = nullcontext()
_ON_THE_HOST = _OnTheHost()
_quietly = np.errstate(all="ignore")
"""Decorates a function that may overflow, which torch does without a warning."""


@cached(256)
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name not in DTYPES and (numpy_only := read_numpy_dtype(name)) is not None:
        return numpy_only
    # ml_dtypes is slow to load, and only narrow floats need it.
    module = np if hasattr(np, name) else import_module("ml_dtypes")
    if not hasattr(module, name):
        raise ShardplanError(f"NumPy has no {name}; use an integer type of the same width.")
    dtype: np.dtype[Any] = np.dtype(getattr(module, name))
    return dtype


@cached(256)
def carrier_dtype(name: str) -> np.dtype[Any]:
    """Return the NumPy dtype in which a run handles elements. Records and fp4 are raw bytes."""
    dtype = numpy_dtype("uint8" if name == "float4_e2m1fn_x2" else name)
    return dtype if dtype.names is None else np.dtype(f"V{dtype.itemsize}")


class Numpy:
    """Does a run's local work with NumPy. Casts follow the rules of `caller`, if it is given."""

    def __init__(self, caller: Library | None = None) -> None:
        self._cast = (caller or self).cast_numpy

    def accept_input(self, value: Any, what: str) -> Array:
        array = _plain(value, what)
        return array if _has_plain_strides(array) else array.copy()

    def accept_output(self, value: Any, what: str) -> Array:
        array = _plain(value, what)
        if not value.flags.writeable:
            raise ShardplanError(f"{what} is read-only; pass an array that can be written.")
        if not _has_plain_strides(array):
            raise ShardplanError(
                f"{what} has strides {array.strides}, which fall between elements; "
                "pass a plain slice."
            )
        if array.dtype.names and _hides_fields(array):
            raise ShardplanError(
                f"{what} is a view of some fields of a record, whose other fields would be "
                "overwritten; pass whole records."
            )
        return array

    def metadata(self, array: Array) -> Metadata:
        width = array.itemsize or 1
        return array.shape, tuple([step // width for step in array.strides]), array.dtype, "cpu"

    def address(self, array: Array) -> int:
        return _address(array)

    def empty(self, shape: Shape, dtype: str, device: Any = None, order: Order = "C") -> Array:
        return np.empty(shape, numpy_dtype(dtype), order)

    def for_the_caller(self, array: Array) -> Array:
        return array

    def mark_written(self, arrays: Sequence[Array]) -> None:
        """Do nothing, as NumPy has no version counters."""

    def aliases(self, arrays: list[Array]) -> list[Array]:
        return arrays

    def to_numpy(self, array: Array) -> Array:
        return array

    @_quietly
    def cast_numpy(self, target: Array, source: Array) -> None:
        np.copyto(target, source, casting="unsafe")

    def from_bytes(self, data: bytes, device: Any) -> Array:
        return np.frombuffer(bytearray(data), np.uint8)

    def to_bytes(self, array: Array) -> bytes:
        return array.tobytes()

    def serving(self, caller: Library) -> Library:
        return self if caller is self else Numpy(caller)

    def adopt(self, shards: list[Any], caller: Library) -> list[Array]:
        return [flat_memory(caller.to_numpy(shard)) for shard in shards]

    def new_stream(self, device: Any) -> None:
        return None

    def context(
        self, device: Any, shards: Sequence[Any] = (), inputs: int = 0, side: Any = None
    ) -> StreamContext:
        return _ON_THE_HOST

    def allocation(self, scratch: Array, allocation: Allocation) -> Array:
        start, stop, dtype = allocation
        return scratch[start:stop].view(carrier_dtype(dtype.name))

    def view(self, memory: Array, view: View) -> Array:
        if view.ranges:
            return memory
        size = memory.itemsize
        strides = [stride * size for stride in view.strides]
        raw = memory.view(np.uint8)
        return np.ndarray(view.shape, memory.dtype, raw, view.offset * size, strides)

    def unowned(self, memories: list[Array]) -> list[Array]:
        return list(map(_unowned, memories))

    def copies(self, targets: list[Array], sources: list[Array]) -> list[Work]:
        pairs = zip(targets, sources, strict=True)
        has_strips = len(targets) > FEW_STRIPS and max(map(_BYTES, targets)) > SMALL_STRIP_BYTES
        return [
            partial(setitem, target, ..., source)
            if target.dtype == source.dtype
            else partial(self._cast, target, source)
            for target, source in (in_bands(pairs) if has_strips else pairs)
        ]

    def indexed_copy(self, target: Array, source: Array, copy: IndexedCopy) -> Work | None:
        return indexed_copy(target, source, copy) if has_many_pieces(copy) else None

    @_quietly
    def fill(self, target: Array, value: float) -> None:
        target.fill(value)

    @_quietly
    def scale(self, target: Array, source: Array, by: float, divides: bool) -> None:
        # As torch does, narrow floats are scaled in float32.
        wide = np.float32 if source.itemsize < 4 else source.dtype
        function = np.divide if divides else np.multiply
        function(source, by, out=target, dtype=wide, casting="unsafe")

    @_quietly
    def combine(self, target: Array, left: Array, right: Array, op: Reduction) -> None:
        _UFUNCS[op](left, right, out=target)


def _address(array: Array) -> int:
    # NumPy's ABI puts the pointer right after the object's header. `ctypes.data` is slow.
    return c_size_t.from_address(id(array) + _HEADER_BYTES).value


def _signature(array: Array) -> Hashable:
    if array.dtype.names:  # whether it hides fields depends on its base
        return None
    return _address(array), array.shape, array.strides, array.dtype, array.flags.writeable


NUMPY: Library = Numpy()
SIGNATURES[np.ndarray] = _signature


def _plain(value: Any, what: str) -> Array:
    if not isinstance(value, np.ndarray | np.generic):
        raise ShardplanError(
            f"{what} is a {type(value).__name__}, not a NumPy array; "
            "pass one kind of array in a call, and only NumPy's to the simulator."
        )
    if hasattr(value, "mask"):
        raise ShardplanError(f"{what} has a mask, which would be lost; move data and mask apart.")
    return np.asarray(value)


def _hides_fields(array: Array) -> bool:
    """Tell whether an array views only some fields of a record, so that its gaps hold data."""
    dtype, owner = array.dtype, array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if owner.dtype == dtype or all(name for name, *_ in dtype.descr):
        return False
    fields = [(name, dtype[name]) for name in dtype.names or ()]
    is_padded = dtype.isalignedstruct and dtype == np.dtype(fields, align=True)
    return not is_padded or len(owner.dtype.names or ()) > len(fields)


def _has_plain_strides(array: Array) -> bool:
    return all(stride % (array.itemsize or 1) == 0 for stride in array.strides)


def _unowned(flat: Array) -> Array:
    """View a flat array without keeping it alive. Use the view only while the memory is valid."""
    interface = {"version": 3, "data": (flat.ctypes.data, False), "shape": (flat.nbytes,)}
    raw = np.asarray(SimpleNamespace(__array_interface__=interface | {"typestr": "|u1"}))
    return raw.view(flat.dtype)


def flat_memory(array: Array) -> Array:
    """Return a flat view of the memory from an array's lowest address to its highest."""
    if array.dtype.names:  # NumPy would copy a record field by field
        array = array.view(f"V{array.itemsize}")
    if array.flags.forc:
        return array.ravel("K")
    array = np.flip(array, tuple(dim for dim, step in enumerate(array.strides) if step < 0))
    width, (low, high) = array.itemsize, byte_bounds(array)
    # as_strided knows only NumPy's own dtypes.
    return as_strided(array.view(f"V{width}"), [(high - low) // width], [width]).view(array.dtype)
