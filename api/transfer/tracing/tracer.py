"""The modes that follow a function's views and copies of meta tensors."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...ir.errors import LimitError
from ...ir.geometry.strided_copies import Copy, StridedView
from ...ir.layout.layout import Shape
from ...pytorch.private.dispatch import (
    CAST,
    UNTRACKED_VIEW,
    VIEWS_THAT_CHANGE_VALUES,
    TorchDispatchMode,
    has_result,
    no_dispatch,
    no_torch_function,
    tensors_written,
    tree_leaves,
    tree_map_only,
)
from .contents import Content, Part, constant
from .operators import INDEX, PAD, REARRANGING, view_of

_ATEN = torch.ops.aten
COPY = _ATEN.copy_.default
FILLS = (_ATEN.fill_.Scalar, _ATEN.fill_.Tensor, _ATEN.zero_.default)
# What these make holds one value, or none. Of a tensor, they read only its metadata.
_FACTORIES = {
    name: value
    for kind, value in (("zeros", 0), ("ones", 1), ("full", ...), ("empty", None))
    for name in (kind, f"{kind}_like", f"new_{kind}")
} | {"empty_strided": None, "new_empty_strided": None}
_META = torch.device("meta")
PLAIN = (Tensor, torch.nn.Parameter)
# What only views a tensor, or only tells its metadata, whatever its arguments are.
_VIEWS = frozenset(
    (
        *(Tensor.narrow, Tensor.chunk, Tensor.split, Tensor.select, Tensor.unbind, Tensor.view),
        *(Tensor.t, Tensor.transpose, Tensor.permute, Tensor.unsqueeze, Tensor.squeeze),
        *(Tensor.detach, Tensor.data.__get__, torch.chunk),  # type: ignore[attr-defined]
    )
)
QUERIES = frozenset(
    (
        *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride),
        *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")),
    )
)
_GET, _SET = Tensor.__getitem__, Tensor.__setitem__
_PAST_DISPATCH = (Tensor.tolist, Tensor.numpy, Tensor.__array__)
_FROM_VALUES = (torch.tensor, torch.as_tensor, Tensor.new_tensor)


class Tracer(TorchDispatchMode):
    """Knows the content of each tensor that a function makes by rearranging its stand-ins.

    A subclass says what becomes of anything else, in `give_up` and `write_outside`.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.contents: weakref.WeakKeyDictionary[Any, Content] = weakref.WeakKeyDictionary()
        self._fresh: weakref.WeakSet[Any] = weakref.WeakSet()
        self._unknown: weakref.WeakSet[Any] = weakref.WeakSet()
        """Real storages that lack the values which a stand-in would have put there."""

    def give_up(self, operator: Any, tensors: Sequence[Tensor]) -> None:
        """Take note that an operator computes with the values of these tensors."""
        raise NotImplementedError

    def write_outside(self, operator: Any, args: Any, kwargs: Any, changed: list[Tensor]) -> None:
        """Stand in for an operator that writes to memory which the function did not allocate."""
        raise NotImplementedError

    def is_constant(self, tensor: Tensor) -> bool:
        """Tell whether a tensor has the values now that it would have in a real call."""
        return not self._is_traced(tensor)

    def stand_in(self, name: str, shape: Shape, dtype: torch.dtype) -> Tensor:
        """Create a meta tensor to pass to the function in place of the tensor `name`."""
        with no_torch_function(), no_dispatch():
            tensor = torch.empty(shape, dtype=dtype, device=_META)
            self.contents[tensor.untyped_storage()] = Content(shape, dtype, name)
        return tensor

    def names_in(self, tensor: Tensor) -> frozenset[str]:
        """Name the stand-ins of which a tensor's storage holds elements."""
        content = self.contents.get(tensor.untyped_storage())
        return content.names if content else frozenset()

    def parts_of(self, tensor: Tensor, copy: Copy) -> list[Part] | None:
        """Return what a copy takes from a tensor's storage, or None if that is not all known."""
        content = self.contents.get(tensor.untyped_storage())
        if content is None or content.dtype != tensor.dtype:  # its bits may be read as another
            return None
        parts = content.read(copy)
        is_complete = content.name or sum(part.copy.size for part in parts) == copy.size
        return parts if is_complete else None

    def is_outside(self, tensor: Tensor) -> bool:
        return not tensor.is_meta and not (self._fresh and tensor.untyped_storage() in self._fresh)

    def _is_traced(self, tensor: Tensor) -> bool:
        return tensor.is_meta or tensor.untyped_storage() in self._unknown

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if any(type(t).__torch_dispatch__ is not Tensor.__torch_dispatch__ for t in tensors):
            return NotImplemented  # a wrapper comes back here with its plain tensors
        with self:  # inference mode leaves it to us to take apart such operations as `to`
            if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if operator in VIEWS_THAT_CHANGE_VALUES:
            self.give_up(operator, tensors)
        if (
            operator.is_view
            or operator is UNTRACKED_VIEW
            or torch.Tag.inplace_view in operator.tags
        ):
            return self._viewed(operator, args, kwargs, tensors)
        if operator.overloadpacket.__name__ in _FACTORIES and "out" not in kwargs:
            return self._made(operator, args, kwargs)
        changed = tensors_written(operator, args, kwargs)
        if any(map(self.is_outside, changed)):
            self.write_outside(operator, args, kwargs, changed)
            return changed[0] if has_result(operator) else None
        if not any(map(self._is_traced, tensors)):
            return self._computed(operator, args, kwargs, tensors, changed)
        try:
            followed = self._followed(operator, args, kwargs)
        except LimitError:
            followed = None
        if followed is not None:
            return followed
        self.give_up(operator, tensors)
        for target in changed:
            self.contents.pop(target.untyped_storage(), None)
            self._unknown.add(target.untyped_storage())
        result = changed[0] if changed else on_meta(operator, args, kwargs)
        return result if has_result(operator) else None

    def _viewed(self, operator: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        if operator.overloadpacket is _ATEN.lift_fresh:  # how torch.tensor() shows its result
            self._fresh.add(args[0].untyped_storage())
        elif not operator.is_view and operator is not UNTRACKED_VIEW and self.is_outside(args[0]):
            self.write_outside(operator, args, kwargs, args[:1])
            return args[0]
        elif operator.overloadpacket in (_ATEN.resize_, _ATEN.resize_as_):
            self.give_up(operator, tensors)
            self.contents.pop(args[0].untyped_storage(), None)
        return operator(*args, **kwargs)

    def _made(self, operator: Any, args: Any, kwargs: Any) -> Tensor:
        """Run a factory, and note the value that its result holds."""
        result: Tensor = operator(*args, **kwargs)
        if result.is_meta and result.dtype == torch.int64:  # indices need their values
            result = operator(*args, **kwargs | {"device": torch.device("cpu")})
        value, storage = _FACTORIES[operator.overloadpacket.__name__], result.untyped_storage()
        flat = (storage.nbytes() // result.element_size(),)
        shape = tuple(result.shape) if result.is_contiguous() else flat
        value = _as_value(args[-1] if value is ... else value, result.dtype)
        parts = [] if value is None else constant(value, result.dtype, StridedView.whole(shape))
        self.contents[storage] = Content.of(shape, result.dtype, parts)
        self._fresh.add(storage)
        return result

    def _computed(
        self, operator: Any, args: Any, kwargs: Any, tensors: list[Tensor], changed: list[Tensor]
    ) -> Any:
        """Run an operator on tensors that have values, and note the memory that it allocates."""
        self.give_up(operator, tensors)
        is_index = operator.overloadpacket is _ATEN.arange or (
            operator is CAST and not args[0].is_floating_point()
        )
        if is_index and kwargs.get("device") == _META:  # indices need their values
            kwargs = kwargs | {"device": torch.device("cpu")}
        if not (operator in FILLS and self._write(operator, *args)):
            for target in changed:
                self.contents.pop(target.untyped_storage(), None)
        result, known = operator(*args, **kwargs), {id(t.untyped_storage()) for t in tensors}
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor) and id(storage := leaf.untyped_storage()) not in known:
                self._fresh.add(storage)
        return result

    def _followed(self, operator: Any, args: Any, kwargs: Any) -> Tensor | None:
        """Return an operator's result with its content noted, or None if that cannot be known."""
        if operator is COPY or operator in FILLS:
            if not self._write(operator, *args[:2]):
                return None
            self._unknown.add(args[0].untyped_storage())
            return args[0]  # type: ignore[no-any-return]
        if operator is _ATEN.index_put_.default and not any(args[3:]):
            places = [index for given in args[1] for index in _without_mask(given)]
            is_known = all(index is None or self.is_constant(index) for index in places)
            if not (is_known and self._scatter(args[0], places, args[2])):
                return None
            self._unknown.add(args[0].untyped_storage())
            return args[0]  # type: ignore[no-any-return]
        if operator in (CAST, _ATEN.clone.default):
            return self._copy_of(args[0], kwargs)
        indices = [leaf for leaf in tree_leaves(args[1:]) if isinstance(leaf, Tensor)]
        if operator not in REARRANGING or not all(map(self.is_constant, indices)):
            return None
        if operator is INDEX:
            args = args[0], [index for given in args[1] for index in _without_mask(given)]
        like = on_meta(operator, args, kwargs)
        shape, dtype = tuple(like.shape), like.dtype
        parts: list[Part] = []
        for source, copy in REARRANGING[operator](shape, *args, **kwargs):
            if (own := self.parts_of(source, copy)) is None:
                return None
            parts += own
        if operator is PAD:
            value = _as_value(args[2] if len(args) > 2 else 0, dtype)
            padding = constant(value, dtype, StridedView.whole(shape))
            content = Content.of(shape, dtype, padding).overwritten(parts)
        else:
            content = Content.of(shape, dtype, parts)
        result = torch.empty(shape, dtype=dtype, device=_META)
        self.contents[result.untyped_storage()] = content
        return result

    def _copy_of(self, source: Tensor, options: Mapping[str, Any]) -> Tensor | None:
        """Follow a clone or a cast, which may keep the order of its source's strides."""
        how = {key: options[key] for key in ("dtype", "memory_format") if key in options}
        result = torch.empty_like(source, device=_META, **how)
        parts: list[Part] | None = []
        if result.numel():
            parts = self.parts_of(source, Copy.between(view_of(source), view_of(result)))
        if parts is None:
            return None
        in_memory = sorted(zip(result.stride(), result.shape, strict=True), reverse=True)
        shape = tuple(size for _, size in in_memory)
        self.contents[result.untyped_storage()] = Content.of(shape, result.dtype, parts)
        return result

    def _scatter(self, target: Tensor, indices: Sequence[Tensor | None], values: Tensor) -> bool:
        """Note `target[indices] = values`, and tell whether that was possible."""
        content = self.contents.get(target.untyped_storage())
        shape = tuple(on_meta(INDEX, (target, indices), {}).shape)
        given = self._copy_of(values.expand(shape), {"memory_format": torch.contiguous_format})
        if content is None or given is None or content.dtype != target.dtype:
            return False
        places = [copy.reversed() for _, copy in REARRANGING[INDEX](shape, target, indices)]
        parts = [part for copy in places for part in self.parts_of(given, copy) or ()]
        self.contents[target.untyped_storage()] = content.overwritten(parts)
        return True

    def _write(self, operator: Any, target: Tensor, source: Any = 0) -> bool:
        """Note a copy or a fill in its target's content, and tell whether that was possible."""
        content, view = self.contents.get(target.untyped_storage()), view_of(target)
        if content is None or content.dtype != target.dtype:
            return False
        if operator is COPY:
            source = source.expand(target.shape)  # which raises as the copy would
        if not target.numel():
            return True
        parts: list[Part] | None
        if isinstance(source, Tensor) and (source.numel() > 1 or not self.is_constant(source)):
            parts = self.parts_of(source, Copy.between(view_of(source.expand(view.shape)), view))
        else:
            parts = constant(_as_value(source, target.dtype), target.dtype, view)
        if parts is not None:
            self.contents[target.untyped_storage()] = content.overwritten(parts)
        return parts is not None


class Watcher(TorchFunctionMode):
    """Intercepts the torch calls that a dispatch mode cannot see, and lets views skip that mode."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in QUERIES and not kwargs:
            return function(*args)
        kwargs = kwargs or {}
        if args and type(args[0]) in PLAIN and (function in _VIEWS or _is_slicing(function, args)):
            with no_dispatch():
                return function(*args, **kwargs)
        if function in _PAST_DISPATCH:
            self._tracer.give_up(function, args[:1])
            if function is not Tensor.tolist:  # the array may be written to
                self._tracer.contents.pop(args[0].untyped_storage(), None)
        elif function in _FROM_VALUES:
            device = kwargs.get("device") or getattr(args[0] if args else None, "device", "cpu")
            kwargs = kwargs | ({"device": "cpu"} if str(device) == "meta" else {})
        elif function is _GET and args[0].is_meta:
            args = args[0], _with_values(args[1])
        elif function is _SET and args[0].is_meta:
            target, index, value = args
            if isinstance(value, int | float):
                value = torch.tensor(value, dtype=target.dtype, device="cpu")
            args = target, _with_values(index), value
        return function(*args, **kwargs)


def _is_slicing(function: Any, args: Any) -> bool:
    if function is not _GET:
        return False
    index = args[1] if type(args[1]) is tuple else args[1:]
    return all(type(one) is int or type(one) is slice for one in index)


def _with_values(index: Any) -> Any:
    """Turn the lists in an index into real tensors, as torch would put them on the meta device."""
    if type(index) is tuple:
        return tuple(map(_with_values, index))
    is_list = isinstance(index, list | range) and all(isinstance(one, int) for one in index)
    if (is_list and len(index)) or type(index).__name__ == "ndarray":
        return torch.tensor(index, device="cpu")
    return index


def _without_mask(index: Tensor | None) -> Sequence[Tensor | None]:
    is_mask = index is not None and not index.is_meta and index.dtype in (torch.bool, torch.uint8)
    return index.nonzero().unbind(1) if index is not None and is_mask else [index]


def _as_value(value: Any, dtype: torch.dtype) -> Any:
    """Return a number as a tensor of this dtype would hold it."""
    if value is None:
        return None
    value = value.item() if isinstance(value, Tensor) else value
    return torch.full((), value, dtype=dtype, device="cpu").item()


def on_meta(operator: Any, args: Any, kwargs: Any) -> Any:
    """Run an operator on meta tensors, which checks their shapes."""
    args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
    return operator(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
