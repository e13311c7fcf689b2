"""Runs a loader on meta tensors, and records which part of each it copies where.

A loader is traced at every run, so the usual views and copies take a short way that skips the
dispatcher.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from itertools import dropwhile
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...ir.layout.boxes import Box
from ...ir.layout.layout import Shape
from ...pytorch.private.dispatch import (
    COPYING_OPERATORS,
    VIEWS_THAT_CHANGE_VALUES,
    TorchDispatchMode,
    has_result,
    no_dispatch,
    no_torch_function,
    tensors_written,
    tree_leaves,
    tree_map_only,
)
from .strided_boxes import Strided, boxes_of

_ATEN = torch.ops.aten
_FILLS = (_ATEN.fill_.Scalar, _ATEN.fill_.Tensor, _ATEN.zero_.default)
# These read no values, or are views though their schema does not say so.
_HARMLESS = ("_unsafe_view", "empty_like", "zeros_like", "ones_like", "full_like", "new_")
# These only rearrange or cast the elements of their inputs.
_REARRANGING = (
    *("cat", "stack", "index", "index_select", "gather", "repeat", "flip", "roll"),
    *("constant_pad_nd", "clone", "_to_copy", "copy_"),
)
_PAST_DISPATCH = (Tensor.tolist, Tensor.numpy, Tensor.__array__)
_META = torch.device("meta")
_PLAIN = (Tensor, torch.nn.Parameter)
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
# What only views a tensor, or only tells its metadata, whatever its arguments are.
_VIEWS = frozenset(
    (
        *(Tensor.narrow, Tensor.chunk, Tensor.split, Tensor.select, Tensor.unbind, Tensor.view),
        *(Tensor.t, Tensor.transpose, Tensor.permute, Tensor.unsqueeze, Tensor.squeeze),
        *(Tensor.detach, Tensor.data.__get__),  # type: ignore[attr-defined]
    )
)
_QUERIES = frozenset(
    (
        *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride),
        *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")),
    )
)
_COPY, _INDEX = Tensor.copy_, Tensor.__getitem__


class Origin(NamedTuple):
    """What a meta tensor's storage stands for: a whole tensor, or a row-major copy of a view."""

    name: str
    shape: Shape
    dtype: torch.dtype
    casts: tuple[torch.dtype, ...] = ()
    parent: "tuple[Origin, Strided] | None" = None


class Write(NamedTuple):
    """A copy of a `view` of an `origin` into `target`, or else a `value` that fills it."""

    name: str | None
    target: Tensor
    origin: Origin | None = None
    view: Strided | None = None
    value: Any = None

    def boxes(self) -> Iterator[tuple[Box, Tensor]]:
        """Yield the boxes of the whole tensor that a copy takes, each with where it goes."""
        if self.origin and self.view:
            yield from _boxes(self.origin, self.view, self.target)


class Recorder(TorchDispatchMode):
    """Records a loader's writes to memory that existed before, in place of making them."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.writes: list[Write] = []
        self.refused: list[Tensor] = []
        """The targets of the writes that cannot be replayed."""
        self.overwritten: list[Tensor] = []
        """Those of `refused` that get new values, and do not just have their old ones changed."""
        self.read_back: set[int] = set()
        """The addresses of the storages that the loader reads after it has copied into them."""
        self.casts: set[tuple[str, torch.dtype]] = set()
        """The tensors that reach the engine with no arithmetic in a refused copy, and as what."""
        self.untraceable: set[str] = set()
        """The tensors with which the real loader must be called."""
        self.current: str | None = None
        self._origins: weakref.WeakKeyDictionary[Any, Origin] = weakref.WeakKeyDictionary()
        self._rearranged: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()
        self._fresh: weakref.WeakSet[Any] = weakref.WeakSet()
        self._writers: dict[int, set[str]] = defaultdict(set)
        self._writes_seen = 0

    def for_another_thread(self) -> "Recorder":
        """Return a new recorder that knows the same stand-ins."""
        other = Recorder()
        vars(other).update(_origins=self._origins, _rearranged=self._rearranged)
        return other

    def stand_in(self, name: str, shape: Shape, dtype: torch.dtype) -> Tensor:
        """Create a meta tensor to pass to the loader in place of the weight `name`.

        That weight becomes the current one, and copies from the tensor are traced back to it.
        """
        with no_torch_function(), no_dispatch():
            tensor, self.current = torch.empty(shape, dtype=dtype, device=_META), name
            self._origins[tensor.untyped_storage()] = Origin(name, shape, dtype)
        return tensor

    def still_held(self) -> set[str]:
        """Name the tensors that the loader has kept, as it might to use them later."""
        return {origin.name for origin in self._origins.values()}

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if any(type(t).__torch_dispatch__ is not Tensor.__torch_dispatch__ for t in tensors):
            return NotImplemented  # a wrapper comes back here with its plain tensors
        with self:  # inference mode leaves it to us to take apart such operations as `to`
            if (result := function.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if function in VIEWS_THAT_CHANGE_VALUES:
            self.give_up(tensors)
        if function.is_view or function.overloadpacket.__name__.startswith(_HARMLESS):
            return self._noted(function(*args, **kwargs), tensors)
        origin = self._origin(args[0]) if function in COPYING_OPERATORS else None
        if origin:
            return self._copy_of(args[0], origin, kwargs.get("dtype") or args[0].dtype)
        changed = tensors_written(function, args, kwargs)
        if any(map(self.is_the_engines, changed)):
            is_copy = function is _ATEN.copy_.default and self.record_copy(args[0], args[1])
            if not (is_copy or (function in _FILLS and self.record_fill(*args[:2]))):
                self.refuse(changed, tensors, overwrites=not _only_updates(function, tensors))
                if function is _ATEN.copy_.default:
                    self.casts |= {(name, args[0].dtype) for name in self._names_in(args[1])}
                _on_meta(function, args, kwargs)  # which raises if the shapes do not fit
            return changed[0] if has_result(function) else None
        self.give_up(tensors)
        if not any(tensor.is_meta for tensor in tensors):
            return self._noted(function(*args, **kwargs), tensors)
        result = changed[0] if changed else _on_meta(function, args, kwargs)
        if function.overloadpacket.__name__ in _REARRANGING:
            names = set().union(*map(self._names_in, tensors))
            self._rearranged[result.untyped_storage()] = names
        return result if has_result(function) else None

    def _names_in(self, tensor: Tensor) -> set[str]:
        """Name the source's tensors whose elements a meta tensor holds, at most cast."""
        if (names := self._rearranged.get(tensor.untyped_storage())) is not None:
            return names
        origin = self._origin(tensor)
        return {origin.name} if origin and origin.dtype == tensor.dtype else set()

    def _origin(self, tensor: Tensor) -> Origin | None:
        return self._origins.get(tensor.untyped_storage())

    def is_the_engines(self, tensor: Tensor) -> bool:
        return not tensor.is_meta and not (self._fresh and tensor.untyped_storage() in self._fresh)

    def _noted(self, result: Any, inputs: list[Tensor]) -> Any:
        """Note the memory that an operation has allocated, which the loader may really write."""
        known = {id(tensor.untyped_storage()) for tensor in inputs}
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor) and id(storage := leaf.untyped_storage()) not in known:
                self._fresh.add(storage)
        return result

    def _copy_of(self, view: Tensor, origin: Origin, dtype: torch.dtype) -> Tensor:
        copy = torch.empty(view.shape, dtype=dtype, device="meta")
        if view.dtype != origin.dtype:  # its bits are read as another dtype
            self.untraceable.add(origin.name)
        self._rearranged[copy.untyped_storage()] = self._names_in(view)
        casts, parent = (*origin.casts, origin.dtype), (origin, _strided(view))
        self._origins[copy.untyped_storage()] = Origin(
            origin.name, copy.shape, dtype, casts, parent
        )
        return copy

    def record_fill(self, target: Tensor, value: Any = 0) -> bool:
        """Record a fill of the engine's memory, if it can be replayed, and tell whether it can."""
        if isinstance(value, Tensor) and (value.is_meta or self._copied_into(value)):
            return False
        self.writes.append(Write(self.current, target, value=value))
        return True

    def record_copy(self, target: Tensor, source: Tensor) -> bool:
        """Record a copy to the engine's memory, if it can be replayed, and tell whether it can."""
        origin = self._origins.get(source.untyped_storage())
        if origin is None or source.dtype != origin.dtype:
            return False
        if origin.casts and not _rounds_once(origin, target.dtype):
            return False
        if source.shape != target.shape:
            source = source.expand(target.shape)  # which raises as the copy would
        self.writes.append(Write(origin.name, target, origin, _strided(source)))
        return True

    def refuse(self, targets: list[Tensor], inputs: list[Tensor], overwrites: bool = True) -> None:
        """Record that a write to `targets` cannot be replayed, without raising.

        The weight being loaded, and those that `inputs` come from, are marked as untraceable, so
        the real loader will be called with them.
        """
        self.give_up(inputs)
        self.refused += targets
        self.overwritten += targets if overwrites else ()
        if self.current is not None:
            self.untraceable.add(self.current)

    def give_up(self, tensors: list[Tensor]) -> None:
        """Mark as untraceable the tensors whose values an operation uses."""
        for tensor in tensors:
            if origin := self._origin(tensor):
                self.untraceable.add(origin.name)
            if writers := self._copied_into(tensor):
                self.untraceable |= writers | ({self.current} if self.current else set())
                self.read_back.add(tensor.untyped_storage().data_ptr())

    def _copied_into(self, tensor: Tensor) -> set[str]:
        """Name the tensors that the loader has so far copied into a tensor's storage."""
        for write in self.writes[self._writes_seen :]:
            if write.origin:
                self._writers[id(write.target.untyped_storage())].add(write.origin.name)
        self._writes_seen = len(self.writes)
        return self._writers.get(id(tensor.untyped_storage()), set())


class Watcher(TorchFunctionMode):
    """Intercepts a loader's torch calls, to catch those that a dispatch mode cannot see.

    An assignment to `tensor.data` is one. Views and plain copies also skip the dispatch mode here.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.engine_tensors: dict[int, Tensor] = {}

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _QUERIES and not kwargs:
            return function(*args)
        recorder, kwargs = self._recorder, kwargs or {}
        if args and type(args[0]) in _PLAIN:
            if function in _VIEWS or (function is _INDEX and _is_view(args[1])):
                with no_dispatch():
                    return function(*args, **kwargs)
            is_plain_copy = function is _COPY and len(args) == 2 and type(args[1]) is Tensor
            if is_plain_copy and recorder.is_the_engines(args[0]) and recorder.record_copy(*args):
                return args[0]
        if function == _SET_DATA:
            recorder.refuse([args[0]], [args[1]])
            return None
        if function in _PAST_DISPATCH:
            recorder.give_up([args[0]])
        return function(*args, **kwargs)


class ListingWatcher(Watcher):
    """Also lists the `engine_tensors`: those that a loader uses but has not made."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._made: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        first = args[0] if args else None
        if isinstance(first, Tensor) and not first.is_meta and id(first) not in self._made:
            self.engine_tensors[id(first)] = first
        result = super().__torch_function__(function, types, args, kwargs)
        for made in result if isinstance(result, tuple | list) else (result,):
            if isinstance(made, Tensor) and not (made.is_meta or id(made) in self.engine_tensors):
                self._made[id(made)] = made
        return result


def _only_updates(function: Any, tensors: list[Tensor]) -> bool:
    """Tell whether an operation only adjusts its target's old values, as `mul_(scale)` does."""
    is_in_place = (
        torch.Tag.pointwise in function.tags and function.overloadpacket.__name__[-1] == "_"
    )
    return is_in_place and not any(t.is_meta and t.numel() == tensors[0].numel() for t in tensors)


def _is_view(index: Any) -> bool:
    if type(index) is tuple:
        return all(map(_is_view, index))
    return type(index) is int or type(index) is slice


def _on_meta(function: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
    return function(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))


def _strided(view: Tensor) -> Strided:
    return Strided(view.storage_offset(), view.stride())  # type: ignore[arg-type]


def _boxes(origin: Origin, view: Strided, target: Tensor) -> Iterator[tuple[Box, Tensor]]:
    """Follow a view back, through any copies, to boxes of the whole tensor."""
    for box, part in boxes_of(view, target, origin.shape):
        if origin.parent:
            parent, copied = origin.parent
            yield from _boxes(parent, copied.from_on(box[0]), part)
        else:
            yield box, part


def _rounds_once(origin: Origin, target: torch.dtype) -> bool:
    """Tell whether a tensor's chain of casts equals a single cast to the target's dtype."""
    first, *between = *origin.casts, origin.dtype
    is_narrow = first.is_floating_point and first.itemsize < 4
    exact = (first, torch.float32) if is_narrow else (first,)
    rest = list(dropwhile(lambda dtype: dtype in exact, between))
    return all(dtype == target for dtype in rest)
