"""Traces a conversion into an index map, which says where each element of each result is from."""

import hashlib
import math
import os
import traceback
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...executor import Extent, dtype_name, overlapping_pairs, overlaps_itself
from ...executor.arrays.torch import torch_dtype
from ...ir.caches import cached, collector_paused
from ...ir.errors import ShardplanError, brief
from ...ir.geometry.strided_copies import Copy, StridedView
from ...ir.layout.layout import Shape
from ...types import Convert
from ..tracing.contents import Origin, Part
from ..tracing.operators import view_of
from ..tracing.tracer import Tracer, Watcher
from . import under

Signatures = Mapping[str, tuple[Shape, str]]
"""The shape and the dtype of each of some tensors."""

_QUANTIZED = "float8", "int8", "uint8"


class Result(NamedTuple):
    """A tensor that is made of parts of others. Each part's copy goes into this one."""

    shape: Shape
    dtype: str
    parts: tuple[Part, ...]
    copy_of: str | None = None
    """The tensor that it is, under another name or not, if nothing else has changed."""

    @classmethod
    def unchanged(cls, name: str, shape: Shape, dtype: str) -> "Result":
        size, origin = math.prod(shape), Origin(name, (torch_dtype(dtype),))
        return cls(shape, dtype, (Part(origin, Copy.of_all(size)),) if size else (), name)

    @property
    def origins(self) -> list[str]:
        """The tensors that it is made of."""
        names = (self.copy_of, *(origin.name for origin, _ in self.parts))
        return [name for name in dict.fromkeys(names) if name is not None]


IndexMap = dict[str, Result]


class _StrictTracer(Tracer):
    """Raises at the first operation that is more than a rearrangement."""

    def __init__(self) -> None:
        super().__init__()
        self.refusal: ShardplanError | None = None

    def give_up(self, operator: Any, tensors: Sequence[Tensor]) -> None:
        if names := sorted(frozenset().union(*map(self.names_in, tensors))):
            self._refuse(f"applies {_name_of(operator)} to {brief(names)[1:-1]}")
        if any(map(self._is_a_captured_weight, tensors)):
            self._refuse(f"applies {_name_of(operator)} to a tensor that it was not given")

    def write_outside(self, operator: Any, args: Any, kwargs: Any, changed: list[Tensor]) -> None:
        self._refuse(f"applies {_name_of(operator)} to a tensor that it has not made")

    def _refuse(self, what: str) -> None:
        # It is kept, in case the function catches it.
        self.refusal = self.refusal or ShardplanError(
            f"The conversion {what}, {_users_line(traceback.extract_stack())}. It can only "
            "rearrange, pad and cast; do the rest beforehand, in a function that lists the tensors."
        )
        raise self.refusal

    def is_constant(self, tensor: Tensor) -> bool:
        return super().is_constant(tensor) and not self._is_a_captured_weight(tensor)

    def _is_a_captured_weight(self, tensor: Tensor) -> bool:
        return self.is_outside(tensor) and tensor.is_floating_point()


def _name_of(operator: Any) -> str:
    return str(getattr(operator, "overloadpacket", operator).__name__)


_NOT_THE_USERS = tuple(
    os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__))
)


def _users_line(stack: Sequence[traceback.FrameSummary]) -> str:
    frame = next((f for f in reversed(stack) if not f.filename.startswith(_NOT_THE_USERS)), None)
    if frame is None:
        return "in torch"
    return f"at {frame.filename}:{frame.lineno}" + (f" ({frame.line})" if frame.line else "")


@collector_paused()
def trace(convert: Convert, tensors: Signatures, prefix: str = "") -> IndexMap:
    """Run a function on stand-ins for the tensors under a prefix, and describe its results."""
    tracer = _StrictTracer()
    stand_ins = {
        name: tracer.stand_in(prefix + name, shape, torch_dtype(dtype))
        for name, (shape, dtype) in under(prefix, tensors).items()
    }
    try:
        with torch.no_grad(), Watcher(tracer), tracer:
            returned = convert(stand_ins)
            results = dict(returned) if isinstance(returned, Iterator | list) else returned
    except Exception as error:
        if tracer.refusal or isinstance(error, ShardplanError):
            raise tracer.refusal or error from None
        line = _users_line(traceback.extract_tb(error.__traceback__))
        raise ShardplanError(
            f"The conversion raises {type(error).__name__}: {error}, {line}. It is called with "
            f"whole meta tensors named {brief(list(under(prefix, tensors)))[1:-1]}."
        ) from error
    if tracer.refusal:
        raise tracer.refusal
    return {prefix + name: _result(tracer, name, one, tensors) for name, one in _named(results)}


def _named(results: Any) -> Iterable[tuple[str, Tensor]]:
    if not isinstance(results, Mapping):
        raise ShardplanError(f"The conversion returns {brief(results)}; return {{name: tensor}}.")
    for name, value in results.items():
        if not (isinstance(name, str) and isinstance(value, Tensor)):
            raise ShardplanError(
                f"The conversion returns {brief(value)} as {brief(name)}; return {{name: tensor}}."
            )
    return results.items()


@cached(2**12)
def _copy_of_all(view: StridedView) -> Copy:
    return Copy.between(view, StridedView.whole(view.shape))


_merged = cached(2**12)(Copy.merged)


def _result(tracer: Tracer, name: str, tensor: Tensor, tensors: Signatures) -> Result:
    shape, dtype = tuple(tensor.shape), dtype_name(tensor.dtype)
    if not tensor.numel():
        same = [one for one in tracer.names_in(tensor) if tensors[one] == (shape, dtype)]
        return Result(shape, dtype, (), same[0] if same else None)
    parts = tracer.parts_of(tensor, _copy_of_all(view_of(tensor)))
    if parts is None:
        raise ShardplanError(
            f"The conversion's result {brief(name)} has elements that are neither copies nor "
            "padding, as after empty(), a view as another dtype, or from a tensor that the "
            "function was not given; list such a tensor with the others."
        )
    merged = tuple([Part(origin, _merged(copy)) for origin, copy in parts])
    (origin, copy), is_same = merged[0], False
    if origin.name is not None and len(origin.dtypes) == 1:
        is_same = tensors[origin.name][0] == shape and copy == Copy.of_all(tensor.numel())
    return Result(shape, dtype, merged, origin.name if is_same else None)


def trace_all(conversions: Mapping[str, Convert], tensors: Signatures) -> IndexMap:
    """Trace a function for each of some prefixes. Tensors under none of them stay as they are."""
    prefixes = tuple(conversions)
    index_map = {
        n: Result.unchanged(n, *t) for n, t in tensors.items() if not n.startswith(prefixes)
    }
    for prefix, convert in conversions.items():
        index_map |= trace(convert, tensors, prefix)
    return index_map


def check_keeps_scales(index_map: IndexMap, tensors: Signatures) -> None:
    """Refuse a source's map that keeps a quantised tensor, and none of the scales beside it."""
    kept = {origin for result in index_map.values() for origin in result.origins}
    scales = defaultdict(list)
    for name in (name for name in tensors if "scale" in name.lower()):
        scales[name.rpartition(".")[0]].append(name)
    for name, (_, dtype) in tensors.items() if scales else ():
        own = [*scales.get(name, ()), *scales.get(name.rpartition(".")[0], ())]
        if own and name in kept and dtype.startswith(_QUANTIZED) and kept.isdisjoint(own):
            raise ShardplanError(
                f"The conversion keeps {brief(name)}, which is {dtype}, and drops {brief(own[0])}, "
                "which may be its scale; keep that too."
            )


def fingerprint(index_map: IndexMap) -> tuple[str, str]:
    """Return a hash of the results' names, and one of all that the map says."""
    texts = repr(sorted(index_map)), repr(sorted(index_map.items()))
    names, whole = (hashlib.sha256(text.encode()).hexdigest()[:16] for text in texts)
    return names, whole


def ties_in(index_map: IndexMap, ties: Iterable[Sequence[str]]) -> list[tuple[str, ...]]:
    """Return the results that are the same elements, given the `ties` of their origins."""
    first = {name: names[0] for names in ties for name in names}
    weights: dict[Hashable, list[str]] = defaultdict(list)
    for name, result in index_map.items():
        if any(origin.name is not None for origin, _ in result.parts):
            parts = [(first.get(o.name or "", o.name), o[1:], copy) for o, copy in result.parts]
            weights[result.shape, *parts].append(name)
    return [tuple(names) for names in weights.values() if len(names) > 1]


def turned_round(index_map: IndexMap, tensors: Signatures) -> IndexMap:
    """Describe the `tensors` that a map reads, as parts of its results. Padding is left out."""
    parts = defaultdict(list)
    for name, result in index_map.items():
        origin = Origin(name, (torch_dtype(result.dtype),))
        for (source, _, _), copy in result.parts:
            parts[source].append(Part(origin, copy.reversed()))
    renamed = {one.copy_of: name for name, one in index_map.items() if one.copy_of is not None}
    return {
        name: Result(
            *tensor, tuple(parts[name]), renamed.get(name) if len(parts[name]) < 2 else None
        )
        for name, tensor in tensors.items()
        if name in parts or name in renamed
    }


def elements_read(index_map: IndexMap, ties: Collection[Sequence[str]]) -> dict[str, int]:
    """Count the elements that a map reads of each tensor. Raise if it reads any twice.

    Tied tensors count as one, and so do results that are the same elements.
    """
    first = {name: names[0] for names in ties for name in names}
    repeats = {name for names in ties_in(index_map, ties) for name in names[1:]}
    reads: dict[str, list[tuple[str, Copy]]] = defaultdict(list)
    for name, result in index_map.items():
        for (origin, _, _), copy in () if name in repeats else result.parts:
            if origin is not None:
                reads[first.get(origin, origin)].append((name, copy))
    sizes: dict[tuple[Copy, ...], int] = {}
    counts = {}
    for origin, own in reads.items():
        if (copies := tuple([copy for _, copy in own])) not in sizes:
            views = (copy.views[0] for copy in copies)
            # NumPy compares the extents, and takes address 0 for a null pointer.
            extents = [Extent(view.offset + 1, view.shape, view.strides, 1) for view in views]
            alone = ((n, n) for n, extent in enumerate(extents) if overlaps_itself(extent))
            if pair := next(alone, None) or next(overlapping_pairs(extents), None):
                results = brief(list(dict.fromkeys(own[number][0] for number in pair)))[1:-1]
                raise ShardplanError(
                    f"The conversion repeats elements of {brief(origin)}, in {results}, so it "
                    "cannot be turned round for a destination; have it take each element once."
                )
            sizes[copies] = sum(copy.size for copy in copies)
        counts[origin] = sizes[copies]
    return counts | {name: counts[head] for name, head in first.items() if head in counts}


def changes(index_map: IndexMap, names: Iterable[str], arrow: str) -> list[str]:
    """Say what has become of each of some tensors, unless it is as it was."""
    results = defaultdict(list)
    for name, result in index_map.items():
        for origin in result.origins:
            results[origin].append(name)
    return [
        f"{name} {arrow} {', '.join(results[name]) or 'nothing'}"
        for name in names
        if results[name] != [name] or index_map[name].copy_of != name
    ]
