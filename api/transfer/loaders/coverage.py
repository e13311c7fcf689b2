"""Finds the tensors of an engine that a loader would leave unwritten, wholly or in part."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from ...executor import Extent, overlapping_pairs
from ...pytorch.private.modules import local_tensor, storage_of
from ...types import Loader
from ..entries import Unwritten, extent_of
from .recording import Recording, engine_of


class _Write(NamedTuple):
    extent: Extent
    name: str | None


def parameters_of(loader: Loader) -> dict[int, tuple[Tensor, list[str]]]:
    """Return the parameters of the module whose method a loader is, each with all its names."""
    found: dict[int, tuple[Tensor, list[str]]] = {}
    if listing := getattr(engine_of(loader), "named_parameters", None):
        for name, parameter in listing(remove_duplicate=False):
            found.setdefault(id(parameter), (parameter, []))[1].append(name)
    return found


def names_in(loader: Loader) -> dict[int, list[str]]:
    """Name the parameters and buffers of the loader's module, by their ids."""
    names = {key: own for key, (_, own) in parameters_of(loader).items()}
    if listing := getattr(engine_of(loader), "named_buffers", None):
        names |= {id(buffer): [name] for name, buffer in listing()}
    return names


def unwritten(
    loader: Loader, recording: Recording, more: Iterable[Tensor] = ()
) -> Iterator[Unwritten]:
    """Yield the module's parameters, and the other tensors written to, that keep old values.

    `more` are further targets of writes. A tensor with no name goes by those of its sources.
    """
    writes: dict[int, list[_Write]] = defaultdict(list)
    unnamed = [(None, target) for target in (*recording.overwritten, *recording.replaced, *more)]
    for name, target in (*((write.name, write.target) for write in recording.writes), *unnamed):
        if (local := local_tensor(target)).numel():
            writes[id(storage_of(local))].append(_Write(extent_of(local), name))
    parameters, names = parameters_of(loader), names_in(loader)
    used = {
        id(tensor): tensor
        for tensor in recording.engine_tensors
        if id(storage_of(tensor)) in writes
    }
    for key, tensor in (used | {key: one for key, (one, _) in parameters.items()}).items():
        local = local_tensor(tensor)
        if not local.numel():
            continue
        inside = _writes_into(extent_of(local), writes.get(id(storage_of(local)), []))
        lacking = _elements_outside(extent_of(local), [write.extent for write in inside])
        if lacking and (inside or key in parameters):
            sources = tuple(dict.fromkeys(write.name for write in inside if write.name))
            what = repr(names[key][0]) if key in names else f"the tensor that takes {sources}"
            problem = f"The loader leaves {lacking:,} of the {local.numel():,} elements of {what}"
            advice = "give it memory, not the meta device" if local.is_meta else "give it a source"
            problem = f"{problem} unwritten; {advice}"
            yield Unwritten(tuple(names.get(key, sources)), problem, is_partly_written=bool(inside))


def _writes_into(tensor: Extent, writes: Sequence[_Write]) -> list[_Write]:
    """Return the writes that lie between a tensor's first and last bytes, at least in part."""
    start, stop = _bounds(tensor)
    return [w for w in writes if w.extent.address < stop and start < _bounds(w.extent)[1]]


def _bounds(extent: Extent) -> tuple[int, int]:
    return extent.address, extent.address + extent.span * extent.width


def _elements_outside(tensor: Extent, writes: Sequence[Extent]) -> int:
    """Count the elements of a tensor that none of the writes reaches."""
    size, (start, stop) = int(np.prod(tensor.shape)), _bounds(tensor)
    if not writes or tensor in writes:
        return 0 if writes else size
    low = min(start, *(write.address for write in writes))
    high = max(stop, *(_bounds(write)[1] for write in writes))
    is_exact = size == tensor.span and (low, high) == (start, stop)
    if is_exact and next(overlapping_pairs(writes), None) is None:
        written = sum(int(np.prod(write.shape)) * write.width for write in writes)
        return size - written // tensor.width
    # Otherwise mark the memory itself, in the smallest unit that any of them has.
    unit = min(extent.width for extent in (tensor, *writes))
    marks = np.zeros((high - low) // unit, bool)

    def marks_of(extent: Extent) -> Any:
        steps = extent.width // unit
        strides = (*(stride * steps for stride in extent.strides), 1)
        return as_strided(marks[(extent.address - low) // unit :], (*extent.shape, steps), strides)

    for write in writes:
        marks_of(write)[...] = True
    return size - int(np.count_nonzero(marks_of(tensor).all(axis=-1)))
