"""Refuses to reverse a transfer whose destination does not have all that its source had."""

from typing import NoReturn

from ..ir.dtypes import dtype_of
from ..ir.errors import ShardplanError, brief
from ..ir.layout.layout import shard_table, tiles
from ..ir.plan import Plan
from .catalog import Catalog
from .sources import JobSource


def check_loses_nothing(plan: Plan, source: JobSource, has_a_loader: bool) -> None:
    """Raise if writing a transfer's destination back would change what its source holds."""
    if has_a_loader:
        _refuse("dst is a loader, which cannot be read")
    for name in source.transform.results if source.transform else ():
        _refuse(f"it quantises {brief(name)}")
    for tensor in plan.tensors:
        name, held, wanted = tensor.name, tensor.source, tensor.target
        if op := shard_table(held.layout).op:
            _refuse(f"it reduces {brief(name)} with {op}, which cannot be undone")
        if not tiles(wanted.layout):
            _refuse(f"dst holds only a part of {brief(name)}, or has ghost cells or overlaps")
        for first, *later in (held.dtype, wanted.dtype), *source.casts_of(name):
            for dtype in later:
                is_wider = first == "bool" or dtype_of(dtype).size > dtype_of(first).size
                if dtype != first and not is_wider:
                    _refuse(f"it narrows {brief(name)} from {first} to {dtype}")


def check_none_is_replaced(names: list[str]) -> None:
    """Raise if the way back would not use the tensors that a caller's mapping now has."""
    if names:
        raise ShardplanError(
            f"{brief(names[0])} has been replaced in its mapping, but a Transfer keeps the tensors "
            "that it was given; write into the old one with copy_(), or pass the new ones to run."
        )


def check_all_go_back(there: Plan, back: Plan, catalog: Catalog) -> None:
    """Raise if the way back leaves out a tensor that the way there has moved."""
    returned = {name for tensor in back.tensors for name in catalog.names_of(tensor.name)}
    for name in sorted({tensor.name for tensor in there.tensors} - returned):
        _refuse(f"src cannot take {brief(name)} back under that name")


def _refuse(cause: str) -> NoReturn:
    raise ShardplanError(
        f"This Transfer has no reverse, as {cause}; if you mean to overwrite src all the same, "
        "construct a Transfer the other way."
    )
