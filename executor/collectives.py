"""Lowers a step to a backend's own collective, where that moves exactly the step's bytes."""

import math
from typing import NamedTuple

import numpy as np

from ..ir.geometry.index_sets import interval, packed
from ..ir.kinds import Kind
from ..ir.layout.layout import Layout, shard_table
from ..ir.steps import Step
from .arena import Temporary
from .program import Collective, Copy, Phase, View

# Narrow floats would round at every hop, and the rest are not portable.
_SUMMED_NATIVELY = ("int32", "int64", "float32", "float64")
_DEALT = ("all_to_all", "gather", "scatter")


class Natives(NamedTuple):
    """The kinds that a backend would rather run itself, over a whole group of `ranks`."""

    kinds: frozenset[Kind] = frozenset()
    ranks: int = 0
    uneven: bool = False
    """Whether ranks may bring different amounts."""


def _is_offered(step: Step, natives: Natives) -> bool:
    """This and what follows read only the plan, so every rank decides alike."""
    # Two ranks gain nothing over a pair of messages.
    whole_group = natives.ranks > 2 and [len(group) for group in step.groups] == [natives.ranks]
    return step.kind in natives.kinds and whole_group and len(step.moves) * step.rounds == 1


def posts_together(step: Step, natives: Natives) -> bool:
    """Whether a step's messages, at most one between two ranks, make one all-to-all."""
    if step.kind not in _DEALT or not _is_offered(step, natives):
        return False
    tables = [shard_table(end.layout) for end in (step.moves[0].input, step.moves[0].output)]
    return all(
        len(t.rank) == len(set(t.rank.tolist()))
        and not any(cuts.is_strided for cuts in t.partitions)
        for t in tables
    )


def runs_natively(step: Step, natives: Natives) -> bool:
    if step.kind in _DEALT or not _is_offered(step, natives):
        return False
    (move,) = step.moves
    if move.input.dtype != move.output.dtype:
        return False
    source, target = move.input.layout, move.output.layout
    held, wanted = shard_table(source), shard_table(target)
    unscaled = all(t.denominator == 1 and (t.weights == 1).all() for t in (held, wanted))
    if not unscaled or wanted.op or any((t.summand < 0).any() for t in (held, wanted)):
        return False
    if step.kind == "all_gather":
        return _in_slabs(source, natives) and _whole_on(target) == natives.ranks
    if step.kind == "broadcast":
        return _whole_on(source) == 1 and _whole_on(target) == natives.ranks
    if held.op != "sum" or move.input.dtype not in _SUMMED_NATIVELY:
        return False
    if not _whole_on(source) == held.summands == natives.ranks:
        return False
    if step.kind == "reduce_scatter":
        return _in_slabs(target, natives)
    # An all_reduce with no via sends more bytes, in fewer steps, than the backend's would.
    return step.kind == "all_reduce" and move.via is not None and _whole_on(target) == natives.ranks


def _whole_on(layout: Layout) -> int:
    """The number of ranks, if each holds the whole tensor in its usual order."""
    table = shard_table(layout)
    whole = layout.mesh is not None and (table.size == math.prod(layout.shape)).all()
    return len(table.rank) if whole else 0


def _in_slabs(layout: Layout, natives: Natives) -> bool:
    """Whether the ranks, in order, hold one stretch each of the flattened tensor."""
    table, shape = shard_table(layout), layout.shape
    if not shape or sorted(table.rank.tolist()) != list(range(natives.ranks)):
        return False
    start = 0
    for row in table.rank.argsort().tolist():
        rows, *rest = table.shape(row)
        if tuple(rest) != shape[1:] or table.region(row)[0] != packed(
            interval(start, start + rows)
        ):
            return False
        start += rows
    return start == shape[0] and (natives.uneven or not np.ptp(table.size))


def collective(step: Step, rank: int, held: View | None, wanted: View, staging: Temporary) -> Phase:
    """All but reduce_scatter work in place on the output, or on a stand-in if that is strided."""
    result = wanted if wanted.is_contiguous else staging.take(wanted.shape)
    (move,) = step.moves
    slabs = shard_table((move.output if step.kind == "reduce_scatter" else move.input).layout)
    counts = tuple(slabs.size[slabs.rank.argsort()].tolist())
    before = []
    source = result
    if held is not None:
        if step.kind == "reduce_scatter":
            source = held if held.is_contiguous else staging.take(held.shape)
        elif step.kind == "all_gather":
            source = result.reshaped(held.shape, sum(counts[:rank]))
        if source != held:
            before.append(Copy(source, held))
    root = move.input.layout.ranks[0]
    flat = (view.reshaped((view.size,)) for view in (source, result))
    return Phase(
        before=tuple(before),
        collective=Collective(step.kind, next(flat), next(flat), root, counts),
        after=(Copy(wanted, result),) if result != wanted else (),
    )
