"""Lowers a step to a backend's own collective, where that moves exactly the step's bytes."""

import math
from typing import NamedTuple

from ..ir.kinds import Kind
from ..ir.layout import Layout, tiling_of
from ..ir.runs import interval, packed
from ..ir.steps import Step
from .arena import Temporary
from .program import Collective, Copy, Phase, View

# Narrow floats would round at every hop, and the rest are not portable.
_SUMMED_NATIVELY = ("int32", "int64", "float32", "float64")


class Natives(NamedTuple):
    """The kinds that a backend would rather run itself, over a whole group of `ranks`."""

    kinds: frozenset[Kind] = frozenset()
    ranks: int = 0


def runs_natively(step: Step, natives: Natives) -> bool:
    """This reads only the plan, so every rank decides alike."""
    # Two ranks gain nothing over a pair of messages.
    whole_group = natives.ranks > 2 and [len(group) for group in step.groups] == [natives.ranks]
    if step.kind not in natives.kinds or not whole_group or len(step.moves) * step.rounds > 1:
        return False
    (move,) = step.moves
    source, target = move.input.layout, move.output.layout
    held, wanted = tiling_of(source), tiling_of(target)
    unscaled = all(t.denominator == 1 and (t.weights == 1).all() for t in (held, wanted))
    if not unscaled or wanted.op or any((t.summand < 0).any() for t in (held, wanted)):
        return False
    if step.kind == "all_gather":
        return _in_even_slabs(source, natives.ranks) and _whole_on(target) == natives.ranks
    if step.kind == "broadcast":
        return _whole_on(source) == 1 and _whole_on(target) == natives.ranks
    if held.op != "sum" or move.input.dtype not in _SUMMED_NATIVELY:
        return False
    if not _whole_on(source) == held.summands == natives.ranks:
        return False
    if step.kind == "reduce_scatter":
        return _in_even_slabs(target, natives.ranks)
    # An all_reduce with no via sends more bytes, in fewer steps, than the backend's would.
    return step.kind == "all_reduce" and move.via is not None and _whole_on(target) == natives.ranks


def _whole_on(layout: Layout) -> int:
    """The number of ranks, if each holds the whole tensor in its usual order."""
    tiling = tiling_of(layout)
    whole = layout.mesh is not None and (tiling.size == math.prod(layout.shape)).all()
    return len(tiling.rank) if whole else 0


def _in_even_slabs(layout: Layout, ranks: int) -> bool:
    """Whether rank r holds the r-th of equal stretches of the flattened tensor."""
    tiling, shape = tiling_of(layout), layout.shape
    if layout.mesh is None or len(tiling.rank) != ranks or not shape or shape[0] % ranks:
        return False
    rows = shape[0] // ranks
    return all(
        tiling.shape(row) == (rows, *shape[1:])
        and tiling.block(row)[0] == packed(interval(rank * rows, (rank + 1) * rows))
        for row, rank in enumerate(tiling.rank.tolist())
    )


def collective(step: Step, rank: int, held: View | None, wanted: View, staging: Temporary) -> Phase:
    """All but reduce_scatter work in place on the output, or on a stand-in if that is strided."""
    result = wanted if wanted.is_contiguous else staging.take(wanted.shape)
    before = []
    source = result
    if held is not None:
        if step.kind == "reduce_scatter":
            source = held if held.is_contiguous else staging.take(held.shape)
        elif step.kind == "all_gather":
            source = result.reshaped(held.shape, rank * held.size)
        if source != held:
            before.append(Copy(source, held))
    root = step.moves[0].input.layout.ranks[0]
    flat = (view.reshaped((view.size,)) for view in (source, result))
    return Phase(
        before=tuple(before),
        collective=Collective(step.kind, next(flat), next(flat), root),
        after=(Copy(wanted, result),) if result != wanted else (),
    )
