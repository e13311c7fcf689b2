"""Records which part of each stand-in a loader copies where in its engine.

A loader is traced at every run, so the usual views and copies take a short way that skips the
dispatcher.
"""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ir.geometry.strided_copies import Copy, StridedView
from ...ir.layout.layout import Shape
from ...pytorch.private.dispatch import no_dispatch, tree_leaves
from ..tracing.operators import view_of
from ..tracing.tracer import COPY, FILLS, PLAIN, QUERIES, Tracer, Watcher, on_meta

_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_COPY = Tensor.copy_


class Write(NamedTuple):
    """A copy into `target` from the tensor `name`, or else a `value` that fills it."""

    name: str | None
    target: Tensor
    source: tuple[tuple[int, ...], int] | None = None
    """The strides and the offset of what is copied, which has the target's shape."""
    value: Any = None

    @property
    def copy(self) -> Copy:
        """The copy from the whole tensor to the target's memory, counted from its start."""
        assert self.source is not None
        shape = tuple(self.target.shape)
        return Copy.between(
            StridedView(shape, *self.source), StridedView(shape, self.target.stride())
        )


class Recorder(Tracer):
    """Records a loader's writes to memory that existed before, in place of making them."""

    def __init__(self) -> None:
        super().__init__()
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
        self._writers: dict[int, set[str]] = defaultdict(set)
        self._writes_seen = 0

    def for_another_thread(self) -> "Recorder":
        """Return a new recorder that knows the same stand-ins."""
        other = Recorder()
        other.contents = self.contents
        return other

    def stand_in(self, name: str, shape: Shape, dtype: torch.dtype) -> Tensor:
        self.current = name
        return super().stand_in(name, shape, dtype)

    def still_held(self) -> set[str]:
        """Name the tensors that the loader has kept, as it might to use them later."""
        return {name for content in self.contents.values() for name in content.names}

    def is_constant(self, tensor: Tensor) -> bool:
        return super().is_constant(tensor) and not self._copied_into(tensor)

    def write_outside(self, operator: Any, args: Any, kwargs: Any, changed: list[Tensor]) -> None:
        if operator is COPY and self.record_copy(args[0], args[1]):
            return
        if operator in FILLS and self._record_fill(*args[:2]):
            return
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        self.refuse(changed, tensors, overwrites=not _only_updates(operator, tensors))
        content = self.contents.get(args[1].untyped_storage()) if operator is COPY else None
        if content and content.dtype == args[1].dtype:
            self.casts |= {(name, args[0].dtype) for name in content.names}
        on_meta(operator, args, kwargs)  # which raises if the shapes do not fit

    def _record_fill(self, target: Tensor, value: Any = 0) -> bool:
        if isinstance(value, Tensor) and not self.is_constant(value):
            return False
        self.writes.append(Write(self.current, target, value=value))
        return True

    def record_copy(self, target: Tensor, source: Tensor) -> bool:
        """Record a copy to the engine's memory, if it can be replayed, and tell whether it can."""
        content = self.contents.get(source.untyped_storage())
        if content is None or source.dtype != content.dtype:
            return False
        with no_dispatch():
            if source.shape != target.shape:
                source = source.expand(target.shape)  # which raises as the copy would
            if content.name is not None:
                place = source.stride(), int(source.storage_offset())
                self.writes.append(Write(content.name, target, place))
                return True
            return self._record_parts(target, source)

    def _record_parts(self, target: Tensor, source: Tensor) -> bool:
        """Record a copy from a tensor that the loader has assembled, as a write for each part."""
        if not target.numel():
            self.writes += (
                Write(name, target, (source.stride(), 0)) for name in self.names_in(source)
            )
            return True
        parts = self.parts_of(source, Copy.between(view_of(source), view_of(target)))
        if parts is None or not all(origin.rounds_once(target.dtype) for origin, _ in parts):
            return False
        for origin, copy in parts:
            taken, written = copy.views
            view = target.as_strided(*written)
            if origin.name is None:
                self.writes.append(
                    Write(self.current, view, value=origin.cast_to(view.dtype).value)
                )
            else:
                self.writes.append(Write(origin.name, view, taken[1:]))
        return True

    def refuse(self, targets: list[Tensor], inputs: list[Tensor], overwrites: bool = True) -> None:
        """Record that a write to `targets` cannot be replayed, without raising.

        The weight being loaded, and those that `inputs` come from, are marked as untraceable, so
        the real loader will be called with them.
        """
        self.give_up(None, inputs)
        self.refused += targets
        self.overwritten += targets if overwrites else ()
        if self.current is not None:
            self.untraceable.add(self.current)

    def give_up(self, operator: Any, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            self.untraceable |= self.names_in(tensor)
            if writers := self._copied_into(tensor):
                self.untraceable |= writers | ({self.current} if self.current else set())
                self.read_back.add(tensor.untyped_storage().data_ptr())

    def _copied_into(self, tensor: Tensor) -> set[str]:
        """Name the tensors that the loader has so far copied into a tensor's storage."""
        for write in self.writes[self._writes_seen :]:
            if write.source and write.name is not None:
                self._writers[id(write.target.untyped_storage())].add(write.name)
        self._writes_seen = len(self.writes)
        return self._writers.get(id(tensor.untyped_storage()), set())


class LoaderWatcher(Watcher):
    """Also catches an assignment to `tensor.data`, and lets plain copies skip the dispatch mode."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._recorder = recorder
        self.engine_tensors: dict[int, Tensor] = {}

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in QUERIES and not kwargs:
            return function(*args)
        recorder = self._recorder
        if function is _COPY and len(args) == 2 and type(args[0]) in PLAIN:
            is_plain = type(args[1]) is Tensor and recorder.is_outside(args[0])
            if is_plain and recorder.record_copy(*args):
                return args[0]
        elif function == _SET_DATA:
            recorder.refuse([args[0]], [args[1]])
            return None
        return Watcher.__torch_function__(self, function, types, args, kwargs)


class ListingWatcher(LoaderWatcher):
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
