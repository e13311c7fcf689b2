"""Decides which of a loader's writes can be replayed, and which tensors need the loader itself."""

import gc
import re
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...executor import Extent, overlapping_pairs
from ...executor.arrays.torch import torch_dtype
from ...ir.errors import ShardplanError, brief
from ...pytorch.private.modules import tensor_tables
from ...types import Loader
from ..catalog import Catalog
from .tracing import Recorder, Watcher, Write

# torch has no class of error for wanting the values of a meta tensor.
_WANTS_VALUES = re.compile(r"\bmeta (tensor|device|kernel)", re.IGNORECASE)


class Replay(NamedTuple):
    """What stands in for a call of a loader: fills, copies, more fills, and then a short call."""

    early_fills: list[Write]
    copies: list[Write]
    late_fills: list[Write]
    whole: list[str]
    """The tensors that cannot be traced, with which the loader itself is called."""
    taken: set[str]
    engine_tensors: list[Tensor]
    needs_inference_mode: bool


def call_loader(loader: Loader, pairs: Iterable[tuple[str, Tensor]]) -> None:
    result = loader(pairs)
    if isinstance(result, Iterator):  # a generator loads only as it is read
        deque(result, maxlen=0)


def replay_of(loader: Loader, offered: Catalog) -> Replay:
    """Trace a loader on a catalog's tensors, without writing to the engine."""
    recorder, engine_tensors = _record(loader, offered, offered)
    writes = _without_overwritten(recorder.writes)
    early, out_of_order = _order(writes)
    whole = recorder.untraceable | out_of_order | _of_mixed_dtypes(writes)
    while whole and None not in whole:
        alone, _ = _record(loader, offered, [name for name in offered if name in whole])
        # Some loaders insist on getting every tensor. Others write over what was replayed.
        more = alone.untraceable & {None} | _overwritten_by(alone, writes)
        if recorder.refused and not (more or alone.refused):
            raise ShardplanError(
                "The loader writes nothing when it is called again, but tracing must call it "
                "more than once; have it keep no record between calls."
            )
        if more <= whole:
            break
        whole |= more
    if None in whole:
        whole, writes = {*offered}, []
    kept = [(number, write) for number, write in enumerate(writes) if write.name not in whole]
    names = [name for name in offered if name in whole]
    return Replay(
        early_fills=[write for number, write in kept if number in early],
        copies=[write for _, write in kept if write.box],
        late_fills=[write for number, write in kept if not write.box and number not in early],
        whole=names,
        taken=recorder.taken | set(names),
        engine_tensors=engine_tensors,
        needs_inference_mode=any(target.is_inference() for target in _targets(recorder)),
    )


def _record(
    loader: Loader, offered: Catalog, names: Collection[str]
) -> tuple[Recorder, list[Tensor]]:
    """Run a loader on meta tensors. If it fails for want of values, call it on the rest."""
    recorder, rest = Recorder(), iter(names)

    def stand_ins() -> Iterator[tuple[str, Tensor]]:
        for name in rest:
            info = offered[name]
            yield name, recorder.stand_in(name, info.shape, torch_dtype(info.dtype))
        recorder.current = None

    has_all = len(names) == len(offered)
    with _tensors_restored(loader), torch.no_grad(), Watcher(recorder) as watcher, recorder:
        while True:
            try:
                call_loader(loader, stand_ins())
                break
            except Exception as error:
                name = recorder.current
                if (name or has_all) and not _wants_values(error):
                    raise _refusal(name, offered, error) from error
                # It may have kept earlier tensors for this one, such as a weight for its scale.
                recorder.untraceable |= {name} | recorder.still_held() - recorder.taken
            if name is None:
                break
            has_all, recorder.current = False, None
        if recorder.still_held():
            gc.collect()
        recorder.untraceable |= recorder.still_held()
    return recorder, watcher.engine_tensors()


def _wants_values(error: Exception) -> bool:
    return isinstance(error, NotImplementedError) or bool(_WANTS_VALUES.search(str(error)))


def _refusal(name: str | None, offered: Catalog, error: Exception) -> ShardplanError:
    what = f"{brief(name)} of shape {offered[name].shape}" if name else "the tensors"
    return ShardplanError(
        f"The loader refuses {what} ({type(error).__name__}: {error}); check that the source is "
        "of the same model, and that the loader takes meta tensors."
    )


def modules_of(loader: Loader) -> Iterable[torch.nn.Module]:
    """List the modules of the engine, if the loader is its method."""
    engine = getattr(loader, "__self__", None)
    return engine.modules() if isinstance(engine, torch.nn.Module) else ()


@contextmanager
def _tensors_restored(loader: Loader) -> Iterator[None]:
    """Put back any tensor of the engine's modules that the loader replaces."""
    tables: list[dict[str, Any]] = [
        table for own in modules_of(loader) for table in (*tensor_tables(own), vars(own))
    ]
    saved = [{name: t for name, t in table.items() if isinstance(t, Tensor)} for table in tables]
    try:
        yield
    finally:
        for table, before in zip(tables, saved, strict=True):
            table.update(before)


def _without_overwritten(writes: Sequence[Write]) -> list[Write]:
    """Keep only the last of several writes to the same view, as for a tied weight."""
    last = {_extent(write.target): number for number, write in enumerate(writes)}
    return [writes[number] for number in sorted(last.values())]


def _order(writes: Sequence[Write]) -> tuple[set[int], set[str | None]]:
    """Return the fills that must precede the copies, and the tensors whose copies overlap."""
    early: set[int] = set()
    out_of_order = set()
    pairs = overlapping_pairs([_extent(write.target) for write in writes])
    for first, second in sorted(pairs, reverse=True):
        if writes[second].box or second in early:
            if writes[first].box:
                out_of_order |= {writes[first].name, writes[second].name}
            else:
                early.add(first)
    return early, out_of_order


def _of_mixed_dtypes(writes: Iterable[Write]) -> set[str | None]:
    kinds = defaultdict(set)
    for write in (write for write in writes if write.box):
        kinds[write.name].add((write.target.dtype, write.target.device))
    return {name for name, own in kinds.items() if len(own) > 1}


def _overwritten_by(alone: Recorder, writes: Iterable[Write]) -> set[str | None]:
    """Name the tensors whose writes share memory with those of another call of the loader."""
    named = [write for write in writes if write.name]
    targets = [write.target for write in named] + _targets(alone)
    pairs = overlapping_pairs(list(map(_extent, targets)))
    return {named[first].name for first, second in pairs if first < len(named) <= second}


def _targets(recorder: Recorder) -> list[Tensor]:
    return [write.target for write in recorder.writes] + recorder.refused


def _extent(view: Tensor) -> Extent:
    return Extent(view.data_ptr(), tuple(view.shape), view.stride(), view.element_size())
