"""Runs a loader on meta tensors, and records which part of each it copies where."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from itertools import dropwhile, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ...ir.layout.boxes import Box
from ...ir.layout.layout import Shape
from ...pytorch.private.dispatch import (
    COPYING_OPERATORS,
    VIEWS_THAT_CHANGE_VALUES,
    TorchDispatchMode,
    has_result,
    tensors_written,
    tree_leaves,
    tree_map_only,
)
from .strided_boxes import Strided, boxes_of

_ATEN = torch.ops.aten
_FILLS = (_ATEN.fill_.Scalar, _ATEN.fill_.Tensor, _ATEN.zero_.default)
# These read no values, or are views though their schema does not say so.
_HARMLESS = ("_unsafe_view", "empty_like", "zeros_like", "ones_like", "full_like", "new_")
_PAST_DISPATCH = (Tensor.tolist, Tensor.numpy, Tensor.__array__)
_MOST_BOXES_IN_A_COPY = 2**12


class Write(NamedTuple):
    """A box of the tensor `name` that goes into `target`, or else a `value` that fills it."""

    name: str | None
    target: Tensor
    box: Box | None = None
    value: Any = None


class _Origin(NamedTuple):
    """What a meta tensor's storage stands for: a whole tensor, or a row-major copy of a view."""

    name: str
    shape: Shape
    dtype: torch.dtype
    casts: tuple[torch.dtype, ...] = ()
    parent: "tuple[_Origin, Strided] | None" = None


class Recorder(TorchDispatchMode):
    """Records a loader's writes to memory that existed before, in place of making them."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.writes: list[Write] = []
        self.refused: list[Tensor] = []
        """The targets of the writes that cannot be replayed."""
        self.untraceable: set[str | None] = set()
        """The tensors that need the real loader. None is work that follows the last tensor."""
        self.taken: set[str] = set()
        """The tensors of which it has copied anything, even an empty part."""
        self.current: str | None = None
        self._origins: weakref.WeakKeyDictionary[Any, _Origin] = weakref.WeakKeyDictionary()
        self._fresh: weakref.WeakSet[Any] = weakref.WeakSet()
        self._writers: dict[int, set[str]] = defaultdict(set)

    def stand_in(self, name: str, shape: Shape, dtype: torch.dtype) -> Tensor:
        """Return the meta tensor for a loader to take next."""
        tensor, self.current = torch.empty(shape, dtype=dtype, device="meta"), name
        self._origins[tensor.untyped_storage()] = _Origin(name, shape, dtype)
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
            self.give_up(tensors, also_current=False)
        if function.is_view or function.overloadpacket.__name__.startswith(_HARMLESS):
            return self._noted(function(*args, **kwargs), tensors)
        origin = self._origin(args[0]) if function in COPYING_OPERATORS else None
        if origin:
            return self._copy_of(args[0], origin, kwargs.get("dtype") or args[0].dtype)
        changed = tensors_written(function, args, kwargs)
        if any(map(self._is_the_engines, changed)):
            if not self._record(function, args):
                self.give_up(tensors, also_current=True)
                self.refused += changed
                _on_meta(function, args, kwargs)  # which raises if the shapes do not fit
            return changed[0] if has_result(function) else None
        self.give_up(tensors, also_current=False)
        if not any(tensor.is_meta for tensor in tensors):
            return self._noted(function(*args, **kwargs), tensors)
        if changed:
            return changed[0] if has_result(function) else None
        return _on_meta(function, args, kwargs)

    def _origin(self, tensor: Tensor) -> _Origin | None:
        return self._origins.get(tensor.untyped_storage())

    def _is_the_engines(self, tensor: Tensor) -> bool:
        return not tensor.is_meta and tensor.untyped_storage() not in self._fresh

    def _noted(self, result: Any, inputs: list[Tensor]) -> Any:
        """Note the memory that an operation has allocated, which the loader may really write."""
        known = {id(tensor.untyped_storage()) for tensor in inputs}
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor) and id(storage := leaf.untyped_storage()) not in known:
                self._fresh.add(storage)
        return result

    def _copy_of(self, view: Tensor, origin: _Origin, dtype: torch.dtype) -> Tensor:
        copy = torch.empty(view.shape, dtype=dtype, device="meta")
        if view.dtype != origin.dtype:  # its bits are read as another dtype
            self.untraceable.add(origin.name)
        casts, parent = (*origin.casts, origin.dtype), (origin, _strided(view))
        self._origins[copy.untyped_storage()] = _Origin(
            origin.name, copy.shape, dtype, casts, parent
        )
        return copy

    def _record(self, function: Any, args: Any) -> bool:
        """Record a write to the engine's memory, and tell whether it can be replayed."""
        target: Tensor = args[0]
        value: Any = args[1] if len(args) > 1 else 0
        if function in _FILLS and not (isinstance(value, Tensor) and value.is_meta):
            self.writes.append(Write(self.current, target, value=value))
            return True
        origin = self._origin(value) if function is _ATEN.copy_.default else None
        if origin is None or value.dtype != origin.dtype or not _rounds_once(origin, target.dtype):
            return False
        view = _strided(value.expand(target.shape))  # which raises as the copy would
        boxes = list(islice(_boxes(origin, view, target), _MOST_BOXES_IN_A_COPY + 1))
        if len(boxes) > _MOST_BOXES_IN_A_COPY:
            return False
        self.writes += (Write(origin.name, part, box) for box, part in boxes)
        self._writers[id(target.untyped_storage())].add(origin.name)
        self.taken.add(origin.name)
        return True

    def give_up(self, tensors: list[Tensor], *, also_current: bool) -> None:
        """Mark as untraceable the tensors whose values an operation uses."""
        for tensor in tensors:
            if origin := self._origin(tensor):
                self.untraceable.add(origin.name)
            self.untraceable |= self._writers.get(id(tensor.untyped_storage()), set())
        if also_current:
            self.untraceable.add(self.current)


class Watcher(TorchFunctionMode):
    """Records what dispatch modes miss: the tensors that a loader uses, and a new `.data`."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._is_own: Any = WeakIdKeyDictionary()

    def engine_tensors(self) -> list[Tensor]:
        """List the tensors that the loader has used, but not made."""
        return [tensor for tensor, is_own in self._is_own.items() if is_own]

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if args and isinstance(args[0], Tensor):
            self._is_own.setdefault(args[0], True)
        if function == Tensor.data.__set__:  # type: ignore[attr-defined]
            self._recorder.untraceable.add(self._recorder.current)
            self._recorder.refused.append(args[0])
            return None
        if function in _PAST_DISPATCH:
            self._recorder.give_up([args[0]], also_current=False)
        result = function(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor):
                self._is_own.setdefault(leaf, False)
        return result


def _on_meta(function: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
    return function(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))


def _strided(view: Tensor) -> Strided:
    return Strided(int(view.storage_offset()), view.stride())


def _boxes(origin: _Origin, view: Strided, target: Tensor) -> Iterator[tuple[Box, Tensor]]:
    """Follow a view back, through any copies, to boxes of the whole tensor."""
    for box, part in boxes_of(view, target, origin.shape):
        if origin.parent:
            parent, copied = origin.parent
            yield from _boxes(parent, copied.from_on(box[0]), part)
        else:
            yield box, part


def _rounds_once(origin: _Origin, target: torch.dtype) -> bool:
    """Tell whether a tensor's chain of casts equals a single cast to the target's dtype."""
    first, *between = *origin.casts, origin.dtype
    is_narrow = first.is_floating_point and first.itemsize < 4
    exact = (first, torch.float32) if is_narrow else (first,)
    rest = list(dropwhile(lambda dtype: dtype in exact, between))
    return all(dtype == target for dtype in rest)
