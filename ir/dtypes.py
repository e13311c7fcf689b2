"""Element types: their names in torch, NumPy, JAX and XLA, and which casts are allowed."""

import ast
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.format import descr_to_dtype, drop_metadata

from .caches import cached
from .errors import ShardplanError, brief, suggest

_LONGEST_NAME = 2**16
# Refused as ambiguous: "i8" is 8 bytes in NumPy but 8 bits in XLA, and torch's int is int32.
_AMBIGUOUS = ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "int")
_BELOW_A_BYTE = re.compile(r"u?int[1-7]|(mx|nv)?fp[46]|nf4|float[46](_e\dm\d(fn)?)?")
_BAD_SPELLING = (TypeError, ValueError, SyntaxError, RecursionError, MemoryError, Warning)


def is_record_list(value: object) -> bool:
    """Tell whether a value is a NumPy record dtype written as a list of (name, dtype) fields."""
    return isinstance(value, list) and bool(value) and all(type(v) is tuple for v in value)


def read_numpy_dtype(value: Any) -> np.dtype[Any] | None:
    """Convert a value or a name from `numpy_name` to a NumPy dtype, or return None."""
    if isinstance(value, np.dtype):
        return value
    with suppress(*_BAD_SPELLING):
        if isinstance(value, str) and len(value) <= _LONGEST_NAME and value not in _AMBIGUOUS:
            if value.startswith("["):
                return descr_to_dtype(ast.literal_eval(value))
            return None if "," in value else np.dtype(value)
        is_scalar_type = isinstance(value, type) and issubclass(value, np.generic)
        if is_scalar_type or is_record_list(value) or value in (bool, int, float, complex, object):
            dtype: np.dtype[Any] = np.dtype(value)
            return dtype
    return None


def numpy_name(dtype: np.dtype[Any]) -> str:
    """Return the name under which a dtype is saved. A record's lists its fields, as .npy does."""
    if dtype.names is not None:
        with suppress(ValueError):  # its fields overlap, or are out of order
            return repr(drop_metadata(dtype).descr)
    return str(dtype)


if TYPE_CHECKING:
    import torch

Reduction = Literal["sum", "max", "min", "product"]


class DType(NamedTuple):
    """An element type: its name, its size in bytes, and whether a reduction supports it."""

    name: str
    size: int
    kind: Literal["bool", "int", "uint", "float", "complex", "bytes"]
    """The kind "bytes" is for NumPy's records, strings and dates, which are only moved."""
    reducible: bool = True

    @property
    def divisible(self) -> bool:
        """Whether values can hold fractions, as an average or a split among summands needs."""
        return self.kind in ("float", "complex")

    def accumulator(self, output: "DType") -> "DType":
        """Return the dtype to reduce in when the result is cast to `output`.

        It is the wider of the two, and at least float32 for floats.
        """
        wide = output if widens(self, output) else self
        return DTYPES["float32"] if wide.kind == "float" and wide.size < 4 else wide

    def identity(self, op: Reduction) -> float:
        """Return the value that leaves any other unchanged under `op`."""
        if op in ("sum", "product"):
            return 0 if op == "sum" else 1
        half = 2 ** (8 * self.size - 1)
        ranges: dict[str, tuple[float, float]] = {
            "bool": (0, 1),
            "uint": (0, 2 * half - 1),
            "int": (-half, half - 1),
            "float": (-np.inf, np.inf),
        }
        lowest, highest = ranges[self.kind]
        return lowest if op == "max" else highest


class _DTypes(dict[str, DType]):
    """The dtypes that torch and NumPy share, by name. Indexing also finds NumPy-only dtypes."""

    def __missing__(self, name: str) -> DType:
        return _named(name)


_LARGEST_ELEMENT = 2**20
_FP8 = ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
DTYPES = _DTypes(
    (dtype.name, dtype)
    for dtype in (
        DType("bool", 1, "bool"),
        *(DType(f"int{8 * size}", size, "int") for size in (1, 2, 4, 8)),
        *(DType(f"uint{8 * size}", size, "uint", size == 1) for size in (1, 2, 4, 8)),
        *(DType(f"float8_{form}", 1, "float", False) for form in _FP8),
        DType("float4_e2m1fn_x2", 1, "float", False),
        DType("bfloat16", 2, "float"),
        *(DType(f"float{8 * size}", size, "float") for size in (2, 4, 8)),
        *(DType(f"complex{8 * size}", size, "complex", size > 4) for size in (4, 8, 16)),
    )
)
_ALIASES = {
    "fp8": "float8_e4m3fn",
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
    "fp32": "float32",
    "float": "float32",
    "fp64": "float64",
    "double": "float64",
    "long": "int64",
    "longlong": "int64",
    # As torch, JAX and XLA shorten them.
    "b8": "bool",
    "pred": "bool",
    "f4e2m1fnx2": "float4_e2m1fn_x2",
    **{f"f8{form}": f"float8_{form}" for form in _FP8},
    **{
        f"{name[0]}{8 * dtype.size}": name
        for name, dtype in DTYPES.items()
        if name.isalnum() and name[0] != "b"
    },
    **{f"s{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
}
_PRINTED = re.compile(
    r"(?:<class '|(?:\w+\.)?dtype\('?)?(?:(?:torch|jax|jnp|numpy|np|ml_dtypes)\.)*(\w+)(?:'>|'?\))?"
)


DTypeLike: TypeAlias = "str | type | np.dtype[Any] | torch.dtype"
"""A dtype as a caller names it."""
DTypeOrPair: TypeAlias = "DTypeLike | Sequence[DTypeLike]"
"""One dtype for both ends of a move, or the source's and the target's."""


def dtype_of(value: object) -> DType:
    """Return the DType for a name, a torch dtype, or anything that NumPy accepts as a dtype."""
    if isinstance(value, str) and value in DTYPES:
        return DTYPES[value]
    if value is float:  # NumPy's meaning, while the name "float" has torch's
        return DTYPES["float64"]
    is_numpy_type = isinstance(value, type) and issubclass(value, np.generic)
    name = getattr(value, "__name__", "") if is_numpy_type else str(value)
    if printed := _PRINTED.fullmatch(name.strip()):
        name = printed[1]
    if name in _AMBIGUOUS and isinstance(value, str):
        raise ShardplanError(
            f"The dtype {brief(value)} is unknown, as NumPy reads it one way and torch or XLA "
            "another; use a full name, such as int8, uint8 or int64."
        )
    name = _ALIASES.get(name, name)
    if name in DTYPES:
        return DTYPES[name]
    if _BELOW_A_BYTE.fullmatch(name):
        raise ShardplanError(
            f"The dtype {brief(value)} is unknown, as its elements are smaller than a byte; "
            "use uint8, and the shape of the packed tensor."
        )
    found = read_numpy_dtype(value)
    if found is None:
        raise ShardplanError(
            f"The dtype {brief(value)} is unknown{suggest(name, DTYPES)}; "
            "use a name such as float32, bfloat16, int64 or bool."
        )
    return _from_numpy(found)


def in_bits(name: Any) -> Any:
    """Spell out "i8" and "u8" for text whose numbers are known to count bits, such as XLA's."""
    return _ALIASES[name] if name in ("i8", "u8") else name


_named = cached(256)(dtype_of)


def _from_numpy(dtype: np.dtype[Any]) -> DType:
    """Convert a NumPy dtype, or raise if its elements cannot be moved as raw bytes."""
    if (name := numpy_name(dtype)) in DTYPES:
        return DTYPES[name]
    if dtype.hasobject:
        cause, remedy = "points to Python objects", "use numbers or strings of a fixed width"
    elif dtype.shape:
        cause, remedy = "is an array", "add its dims to the shape"
    elif not 0 < dtype.itemsize <= _LARGEST_ELEMENT:
        cause, remedy = f"has {dtype.itemsize:,} bytes", f"use 1 to {_LARGEST_ELEMENT:,}"
    elif dtype.isbuiltin == 2 or read_numpy_dtype(name) != dtype:
        cause = "is unknown, or has fields that overlap or are out of order"
        remedy = f"view the array as 'V{dtype.itemsize}'"
    else:
        return DType(name, dtype.itemsize, "bytes", reducible=False)
    raise ShardplanError(f"The dtype {brief(name)} {cause}; {remedy}.")


def dtypes_of(value: object) -> tuple[DType, DType]:
    """Return the source's and the target's dtype, given one dtype for both or a pair."""
    if isinstance(value, (tuple, list)) and len(value) == 2 and not is_record_list(value):
        if str(value[1]) == "float" != str(value[0]):  # no array is checked against a cast's target
            raise ShardplanError(
                "A cast to 'float' gives float64 in NumPy but float32 in torch; name one of those."
            )
        return dtype_of(value[0]), dtype_of(value[1])
    dtype = dtype_of(value)
    return dtype, dtype


def check_partial(dtype: DType, op: str) -> None:
    """Raise if a partial layout with the reduction `op` cannot hold this dtype."""
    if dtype.kind == "bytes":
        cause, remedy = "it moves as bytes", "use a plain number in this machine's byte order"
    elif not dtype.reducible:
        cause, remedy = "torch cannot reduce it", "use a wider or a signed dtype"
    elif op == "avg" and not dtype.divisible:
        cause, remedy = "an average would be truncated", "use P(sum) or a floating dtype"
    elif op in ("max", "min") and dtype.kind == "complex":
        cause, remedy = "complex numbers have no order", "use a real dtype"
    else:
        return
    raise ShardplanError(f"P({op}) cannot hold {dtype.name}, as {cause}; {remedy}.")


def narrower(source: DType, target: DType) -> DType:
    """Return the smaller dtype, or `target` on a tie. Values that are cast travel in it."""
    return target if target.size <= source.size else source


def check_cast(source: DType, target: DType, stays_partial: bool) -> None:
    """Raise if `source` cannot be cast to `target`. `stays_partial` is for a partial target."""
    if source == target:
        return
    if "bytes" in (source.kind, target.kind):
        cause = f"{(source if source.kind == 'bytes' else target).name} moves as bytes"
    elif "float4_e2m1fn_x2" in (source.name, target.name):
        cause = "float4_e2m1fn_x2 holds two values in each element"
    elif source.kind == "complex" and target.kind != "complex":
        cause = "that would drop the imaginary part"
    elif stays_partial and not (source.divisible and target.divisible):
        cause = "the target is partial, and only floating-point summands keep their sum when cast"
    else:
        return
    raise ShardplanError(
        f"{source.name} cannot be cast to {target.name}, as {cause}; give both sides one dtype."
    )


def widens(source: DType, target: DType) -> bool:
    """Tell whether `target` is wider than `source`, and sums of `source` can be formed in it."""
    keeps_fractions = target.divisible or not source.divisible
    is_number = source.kind != "bool"  # a sum of bools is their `or`
    return target.size > source.size and target.reducible and keeps_fractions and is_number


def needs_scaling(source: DType, target: DType) -> bool:
    """Tell whether a cast quantises a float to one byte, which needs a scale to be accurate."""
    return source.kind == "float" and source.size > target.size == 1 and target.kind != "bool"
