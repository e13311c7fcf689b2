"""Gradients of a run on plain tensors."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch

from .executor.arguments import as_result, is_named, listed
from .executor.execute import launch
from .executor.groups import member_of
from .executor.handles import amend
from .executor.lowering import Lowering, lowering_of
from .ir.errors import ShardplanError
from .ir.layout.layout import Layout, placements_of, shard_table
from .ir.layout.placements import Partial, Placement, Replicate
from .planner.drafts import with_partial
from .planner.planning import plan as make_plan


def tracked(
    lowering: Lowering,
    local: Any,
    out: Any,
    group: Any,
    async_op: bool,
    check: bool | None,
    replicated_loss: bool,
) -> Any:
    """Run on tensors of which one requires grad."""
    return _run(_Call(lowering, group, replicated_loss), local, out, async_op, check)


class _Call(NamedTuple):
    lowering: Lowering
    group: Any
    replicated_loss: bool
    way_back: Lowering | None = None
    """For a run that carries a gradient, what carries that gradient's own."""


def _run(
    call: _Call, local: Any, out: Any = None, async_op: bool = False, check: bool | None = False
) -> Any:
    inputs = listed(local)
    tracks = torch.is_grad_enabled() and any(getattr(t, "requires_grad", False) for t in inputs)
    fault = None
    if tracks and is_named(call.lowering, local):
        fault = (
            "A tensor requires grad, which a plan of named tensors cannot carry; "
            "detach it, or use torch.no_grad()."
        )
    elif tracks and out is not None:
        fault = (
            "The input requires grad, which a result written to out cannot carry; "
            "leave out out, or use torch.no_grad()."
        )
    handle = launch(call.lowering, local, out, call.group, check, fault)
    if handle is None:
        return None
    if tracks:
        # The node is made now, so that all ranks order their backward passes alike.
        amend(handle, lambda result: as_result(list(_track(call, listed(result), *inputs))))
    return handle if async_op else handle.wait()


class _Tracked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, outputs: list[torch.Tensor], *inputs: torch.Tensor) -> Any:
        ctx.call, ctx.shapes = call, [tensor.shape for tensor in inputs]
        if _reduction(call.lowering) in ("max", "min"):
            ctx.save_for_backward(*inputs)
        return tuple(outputs) or (inputs[0].new_empty(0),)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        call, lowering = ctx.call, ctx.call.lowering
        op = _reduction(lowering)
        held, wanted = (shard_table(end.layout).op for end in (lowering.source, lowering.target))
        if (
            op == "product"
            or (op in ("max", "min") and wanted)
            or (lowering.is_adjoint and held not in (None, "sum"))
        ):
            raise ShardplanError(
                f"Going from {lowering.source.layout} to {lowering.target.layout} has no gradient; "
                "only a sum, an average, and a whole max or min have one, so detach the input."
            )
        back = _from_one_loss if call.replicated_loss else _from_all_losses
        shards = listed(back(call, list(gradients)))
        rank = _rank(call)
        if not lowering.shards(rank).inputs:
            # The empty result keeps this rank in a second backward pass.
            nothing = shards[0] if shards else gradients[0].new_empty(0)
            return None, None, *(nothing.reshape(shape) for shape in ctx.shapes)
        if op in ("max", "min"):
            shards = [shards[0] * _share_of_extreme(call, ctx.saved_tensors[0])]
        return None, None, *shards


_track: Callable[..., Any] = _Tracked.apply


def _reduction(lowering: Lowering) -> str | None:
    """The operation that a run carries out, if any."""
    if lowering.is_adjoint:
        return None
    return next((m.reduce for step in lowering.plan.steps for m in step.moves if m.reduce), None)


def _rank(call: _Call) -> int:
    return int(member_of(call.group).rank())


def _from_all_losses(call: _Call, gradients: list[torch.Tensor]) -> Any:
    linear = call.lowering
    if _reduction(linear) in ("max", "min"):
        linear = _between(call, _summed(linear.source.layout), linear.target.layout)
    return _run(call._replace(lowering=linear.adjoint), gradients)


def _from_one_loss(call: _Call, gradients: list[torch.Tensor]) -> Any:
    """The gradient is one whole tensor, which moves as any other does."""
    if call.way_back:
        return _run(call._replace(lowering=call.way_back, way_back=call.lowering), gradients)
    source, target = call.lowering.source.layout, call.lowering.target.layout
    # Each summand of a mean gets its weight's part of the gradient, and the parts add up.
    held = with_partial(
        target, tuple(Partial() if _is_mean(p) else Replicate() for p in placements_of(target))
    )
    again = _between(call, _summed(source), target) if torch.is_grad_enabled() else None
    shards = _run(
        call._replace(lowering=_between(call, held, _reduced(source)), way_back=again), gradients
    )
    table = shard_table(source)
    if any(map(_is_mean, placements_of(source))):
        for row in table.rows_of(_rank(call)):
            summand = table.summand[row]
            shards = shards * float(table.weights[summand] / table.denominator * (summand >= 0))
    return shards


def _is_mean(placement: Placement) -> bool:
    return isinstance(placement, Partial) and placement.op == "avg"


@torch.no_grad()
def _share_of_extreme(call: _Call, summand: torch.Tensor) -> torch.Tensor:
    """As in torch.amax, ranks that tie share the gradient evenly."""
    source = call.lowering.source.layout
    whole, counts = _reduced(source), _summed(source)
    extreme = _run(call._replace(lowering=_between(call, source, whole)), summand)
    holds = ((summand == extreme) | summand.isnan()).int()
    ties = _run(call._replace(lowering=_between(call, counts, whole, "int32")), holds)
    return cast(torch.Tensor, holds.to(summand.dtype) / ties)


def _between(call: _Call, source: Layout, target: Layout, dtype: str | None = None) -> Lowering:
    plan, dtype = call.lowering.plan, dtype or call.lowering.source.dtype
    return lowering_of(
        make_plan(source, target, dtype, plan.topology, plan.objective, plan.memory_limit)
    )


def _summed(layout: Layout) -> Layout:
    return with_partial(layout, (Partial(),) * len(placements_of(layout)))


def _reduced(layout: Layout) -> Layout:
    return with_partial(layout, (Replicate(),) * len(placements_of(layout)))
