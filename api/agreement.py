"""Ranks tell each other of their local tensors, so that a mistake raises on all of them."""

from collections.abc import Mapping
from typing import Any

from .executor.arguments import dtype_name, listed
from .executor.libraries import library_of
from .executor.sharing import Report
from .ir.errors import ShardplanError, brief


def agreed(reports: Mapping[int, Report], field: str) -> Any:
    """The one value that ranks report for a field, or None if none does."""
    told = {rank: one[field] for rank, one in reports.items() if one.get(field) is not None}
    sides: dict[str, list[int]] = {}
    for rank, value in told.items():
        sides.setdefault(repr(value), []).append(rank)
    if len(sides) > 1:
        views = (
            f"{brief(told[ranks[0]])} on rank{'s' * (len(ranks) > 1)} {brief(ranks)[1:-1]}"
            for ranks in list(sides.values())[:4]
        )
        raise ShardplanError(
            f"Ranks disagree on the {field}: {' but '.join(views)}; make it the same."
        )
    return next(iter(told.values()), None)


def traits(local: Any, what: str) -> Report:
    """What must agree among the shards of one tensor, with the shapes of this rank's."""
    shards = listed(local)
    for shard in shards:
        library_of(shard, what).accept_input(shard, what)
    report: Report = {"shapes": [list(shard.shape) for shard in shards]}
    for field, values in {
        "dtype": {dtype_name(shard.dtype) for shard in shards},
        "device type": {getattr(shard.device, "type", "cpu") for shard in shards},
        "requires_grad": {getattr(shard, "requires_grad", False) for shard in shards},
    }.items():
        if len(values) > 1:
            raise ShardplanError(f"{what} has shards that differ in {field}; make it the same.")
        report[field] = next(iter(values), None)
    return report
