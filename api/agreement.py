"""Ranks tell each other of their local tensors, so that a mistake raises on all of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch.distributed as dist

from .executor.arguments import listed
from .executor.execute import resolve_group, share
from .executor.tensors import accept_input
from .ir.errors import ShardplanError, brief, on_rank

Report = dict[str, Any]


def member_of(group: Any) -> dist.ProcessGroup:
    resolved = resolve_group(group)
    if resolved is None:
        raise ShardplanError(
            f"Rank {dist.get_rank()} is not in the group; call only on its members."
        )
    return resolved


def compare_notes(
    describe: Callable[[], Report], ranks: Sequence[int], group: dist.ProcessGroup
) -> dict[int, Report]:
    """Every rank's report. If one rank cannot make its own, all raise its error."""
    try:
        report = describe()
    except ShardplanError as fault:
        report = {"fault": str(fault)}
    reports = dict(zip(ranks, share(report, ranks, group), strict=True))
    for rank, one in reports.items():
        if "fault" in one:
            raise on_rank(rank, one["fault"])
    return reports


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
        accept_input(shard, what)
    report: Report = {"shapes": [list(shard.shape) for shard in shards]}
    for field, values in {
        "dtype": {str(shard.dtype).removeprefix("torch.") for shard in shards},
        "device type": {shard.device.type for shard in shards},
        "requires_grad": {shard.requires_grad for shard in shards},
    }.items():
        if len(values) > 1:
            raise ShardplanError(f"{what} has shards that differ in {field}; make it the same.")
        report[field] = next(iter(values), None)
    return report
