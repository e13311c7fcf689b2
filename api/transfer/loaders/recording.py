"""Calls a loader on a catalog's tensors while it is traced, and leaves the engine as it was."""

import gc
import re
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...executor.arrays.torch import torch_dtype
from ...ir.errors import ShardplanError, brief
from ...pytorch.private.modules import local_tensor, tensor_tables
from ...types import Loader
from ..catalog import Catalog
from .tracing import ListingWatcher, LoaderWatcher, Recorder, Write

# torch has no class of error for wanting the values of a meta tensor.
_WANTS_VALUES = re.compile(r"\bmeta (tensor|device|kernel)", re.IGNORECASE)
# The ways in which loaders refuse a tensor of another shape.
_SHAPE_ERRORS = AssertionError, IndexError, RuntimeError, ValueError
_ASKS_FOR_VALUES = ("item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__index__")
_REGISTRATION_HOOKS = (
    nn.modules.module.register_module_parameter_registration_hook,
    nn.modules.module.register_module_buffer_registration_hook,
)


class Recording(NamedTuple):
    """What one call of a loader would have done."""

    writes: list[Write]
    refused: list[Tensor]
    """The targets of the writes that cannot be replayed."""
    overwritten: list[Tensor]
    """Those of `refused` that get new values, and do not just have their old ones changed."""
    read_back: set[int]
    """The addresses of the storages that it reads after it has copied into them."""
    replaced: list[Tensor]
    """The parameters and buffers that it puts other tensors in the place of."""
    untraceable: set[str]
    needs_all: bool
    """Whether it failed after its last tensor, and so needs all of them at once."""
    passed_over: set[str]
    """The tensors that it has refused, and that the caller lets it do without."""
    parameters: list[int]
    """The ids of all the parameters of its module."""
    engine_tensors: list[Tensor]

    def summary(self) -> object:
        """Return a value that is equal for two calls if one analysis serves both."""
        writes = [(w.name, w.source, _place(w.target)) for w in self.writes]
        targets = [_place(local_tensor(target)) for target in (*self.refused, *self.replaced)]
        names = self.untraceable, self.passed_over
        return writes, targets, names, self.read_back, self.needs_all, self.parameters


def _place(view: Tensor) -> object:
    return view.data_ptr(), view.shape, view.stride(), view.dtype


def engine_of(loader: Any) -> Any:
    """Return the object whose method a loader is, also behind `partial` or a decorator, or None."""
    while loader is not None and not hasattr(loader, "__self__"):
        if not isinstance(loader, partial):
            loader = getattr(loader, "__wrapped__", None)
        elif loader.args and isinstance(loader.args[0], nn.Module):
            return loader.args[0]
        else:
            loader = loader.func
    return getattr(loader, "__self__", None)


def call_loader(loader: Loader, pairs: Iterable[tuple[str, Tensor]]) -> None:
    result = loader(pairs)
    if isinstance(result, Iterator):  # a generator loads only as it is read
        deque(result, maxlen=0)


def record(
    loader: Loader,
    catalog: Catalog,
    names: Collection[str],
    is_kept: Callable[[str], bool],
    *,
    lists_tensors: bool = False,
) -> Recording:
    """Run a loader on meta tensors. If it fails for want of values, call it on the rest."""
    recorder, rest, passed_over = Recorder(), iter(names), set()

    def stand_ins() -> Iterator[tuple[str, Tensor]]:
        for name in rest:
            info = catalog[name]
            yield name, recorder.stand_in(name, info.shape, torch_dtype(info.dtype))
        recorder.current = None

    has_all, needs_all = len(names) == len(catalog), False
    watcher = (ListingWatcher if lists_tensors else LoaderWatcher)(recorder)
    with _tensors_restored(loader) as (parameters, replaced), torch.no_grad(), watcher, recorder:
        while True:
            try:
                call_loader(loader, stand_ins())
                break
            except Exception as error:
                name = recorder.current
                is_misfit = isinstance(error, _SHAPE_ERRORS) and not _wants_values(error)
                if name and is_misfit and is_kept(name):
                    passed_over.add(name)
                elif (name or has_all) and not _wants_values(error):
                    raise _refusal(name, catalog, error) from error
                else:
                    # It may have kept earlier tensors for this one, such as a weight for its scale.
                    copied = {write.name for write in recorder.writes if write.source}
                    recorder.untraceable |= {name} if name else set()
                    recorder.untraceable |= recorder.still_held() - copied
            if needs_all := name is None:
                break
            has_all, recorder.current = False, None
        if recorder.still_held():
            gc.collect()
        recorder.untraceable |= recorder.still_held()
    return Recording(
        writes=[write for write in recorder.writes if write.name not in passed_over],
        refused=recorder.refused,
        overwritten=recorder.overwritten,
        read_back=recorder.read_back,
        replaced=replaced,
        untraceable=recorder.untraceable - passed_over,
        needs_all=needs_all,
        passed_over=passed_over,
        parameters=parameters,
        engine_tensors=list(watcher.engine_tensors.values()),
    )


def _wants_values(error: Exception) -> bool:
    return isinstance(error, NotImplementedError) or bool(_WANTS_VALUES.search(str(error)))


def _refusal(name: str | None, catalog: Catalog, error: Exception) -> ShardplanError:
    what = f"{brief(name)} of shape {catalog[name].shape}" if name else "the tensors"
    return ShardplanError(
        f"The loader refuses {what} ({type(error).__name__}: {error}); check that the source is "
        "of the same model, and that the loader takes meta tensors."
    )


@contextmanager
def _tensors_restored(loader: Loader) -> Iterator[tuple[list[int], list[Tensor]]]:
    """Put back the tensors of the loader's module that it replaces, and stand-ins in any module.

    Yields the parameters' ids, and a list that gets the replaced parameters and buffers. A cache
    that the loader drops or computes anew stays so.
    """
    engine = engine_of(loader)
    modules = list(engine.modules()) if isinstance(engine, nn.Module) else []
    tables = [table for module in modules for table in (*tensor_tables(module), vars(module))]
    saved = list(map(dict.copy, tables))
    replaced: list[Tensor] = []
    known = set(map(id, modules))

    def before_assignment(module: nn.Module, _: str, tensor: Tensor | None) -> None:
        if tensor is not None and tensor.is_meta and id(module) not in known:
            known.add(id(module))
            tables.extend((*tensor_tables(module), vars(module)))
            saved.extend(map(dict.copy, tables[-3:]))

    with ExitStack() as hooks:
        for register in _REGISTRATION_HOOKS:
            hooks.enter_context(register(before_assignment))
        try:
            yield [id(parameter) for table in saved[::3] for parameter in table.values()], replaced
        finally:
            for number, (table, before) in enumerate(zip(tables, saved, strict=True)):
                if len(table) != len(before) or not all(map(is_, table.values(), before.values())):
                    replaced += _restore(table, before, ("parameter", "buffer", None)[number % 3])


def _restore(table: dict[str, Any], before: dict[str, Any], kind: str | None) -> Iterator[Tensor]:
    for name, old in before.items():
        new = table.get(name)
        is_state = kind == "parameter" or (kind == "buffer" and new is not None)
        if new is not old and (is_state or getattr(new, "is_meta", False)):
            table[name] = old
            if kind and old is not None:
                yield old


class Probed(NamedTuple):
    """What a loader does with the tensors that it cannot be traced for."""

    targets: list[Tensor]
    casts: set[tuple[str, torch.dtype]]
    """The tensors that it copies into the engine with no arithmetic, and as what."""
    ignored: set[str]


def probe(loader: Loader, catalog: Catalog, names: Collection[str]) -> Probed:
    """Find out what a loader does with tensors that it cannot be traced for. This writes nothing.

    Its stand-ins read as all ones, and record copies that are made in other threads too.
    """
    recorders, tracing_thread = [Recorder()], threading.current_thread()

    class Probe(Tensor):
        @classmethod
        def __torch_function__(
            cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if getattr(function, "__name__", "") in _ASKS_FOR_VALUES:
                main.give_up(function, args[:1])
                return function(torch.ones(args[0].shape, dtype=args[0].dtype, device="cpu"))
            as_usual: Any = super().__torch_function__
            if threading.current_thread() is tracing_thread:
                return as_usual(function, types, args, kwargs or {})
            recorders.append(recorder := main.for_another_thread())
            with lock, torch.no_grad(), recorder:
                return as_usual(function, types, args, kwargs or {})

    lock, main = threading.RLock(), recorders[0]
    pairs = (
        (n, main.stand_in(n, catalog[n].shape, torch_dtype(catalog[n].dtype)).as_subclass(Probe))
        for n in names
    )
    with _tensors_restored(loader) as (_, replaced), torch.no_grad(), LoaderWatcher(main), main:
        try:
            call_loader(loader, pairs)
            ignored = set(names) - main.still_held()
        except Exception:  # it has not shown what it does with the rest
            ignored = set()
    writes = [write for one in recorders for write in one.writes]
    copies = {(w.name, w.target.dtype) for w in writes if w.source and w.name is not None}
    others = [*replaced, *(target for one in recorders for target in one.overwritten)]
    return Probed(
        targets=[*(write.target for write in writes), *others],
        casts=copies.union(*(one.casts for one in recorders)),
        ignored=ignored.difference(dict(copies), *(one.untraceable for one in recorders)),
    )
