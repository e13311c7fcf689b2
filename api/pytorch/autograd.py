"""Runs `execute` under autograd or a dispatch mode, and computes its gradients."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import torch

from ..executor import (
    OUTPUTS,
    Communicator,
    Handle,
    Usage,
    as_result,
    checked_shards,
    is_named,
    listed,
    prepare_run,
    result_of,
)
from ..ir.errors import ShardplanError
from ..ir.layout.layout import Layout, placements_of, shard_table, tiles, with_partial
from ..ir.layout.placements import Partial, Placement, Replicate
from ..ir.plan import Plan
from ..planner import adjoint_of, plan
from .traced import can_trace, check_untraced, must_trace, run_traced


class Tracked(NamedTuple):
    """A call of `execute` that autograd or a dispatch mode may have to follow."""

    plan: Plan
    communicator: Communicator
    replicated_loss: bool
    backward_plan: Plan | None = None
    """The plan for double backward, if this call moves the gradient of a replicated loss."""
    backward_of: int = 0
    """The number of the run whose gradient this call moves, if it does."""

    def run(
        self, local: Any, out: Any = None, async_op: bool = False, check: bool | None = False
    ) -> Any:
        """Run the plan as `execute` does, and record it for autograd if an input requires grad."""
        inputs = listed(local)
        tracks = torch.is_grad_enabled() and any(getattr(t, "requires_grad", False) for t in inputs)
        fault = None
        if tracks and (self.plan.named or isinstance(local, Mapping)):
            fault = (
                "A tensor requires grad, which a plan of named tensors cannot carry; "
                "detach it, or use torch.no_grad()."
            )
        elif tracks and out is not None:
            fault = (
                "The input requires grad, which a result written to out cannot carry; "
                "leave out out, or use torch.no_grad()."
            )

        def arguments() -> tuple[Any, Any]:
            if fault:
                raise ShardplanError(fault)
            return local, out

        if must_trace(None) and can_trace(self.communicator, inputs + listed(out)):
            result = self._run_traced(arguments, inputs, check, tracks)
            return Handle(None, self.communicator.runs, result) if async_op else result
        run = prepare_run(self.plan, arguments, self.communicator, check, self._usage(tracks))
        if run is None:
            return None
        result = run.result
        if tracks:
            # The node is made before the run, so that backward has the same order on all ranks.
            back = self._replace(backward_of=run.number)
            result = as_result(list(_track(back, lambda: listed(run.result), *inputs)))
        if async_op:
            return run.start(result)
        run.complete()
        return result

    def _run_traced(
        self,
        arguments: Callable[[], tuple[Any, Any]],
        inputs: list[Any],
        check: bool | None,
        tracks: bool,
    ) -> Any:
        """Run as functional collectives."""
        plan, communicator = self.plan, self.communicator
        executable, rank = communicator.executable(plan), communicator.rank
        check_untraced(plan, arguments, communicator, check, self._usage(tracks), inputs)
        peers = executable.participants if executable.communicates else ()
        communicator.settle_failures(peers)
        with communicator.recording_failures(peers):
            local, out = arguments()
            shards = checked_shards(local, executable, rank)
        if not any(executable.shards(rank)):
            return None
        # As in an eager run, inputs on the host are uploaded if `out` is on a device.
        like = min(listed(local) + listed(out), key=lambda tensor: tensor.is_cpu, default=None)
        if like is None:
            like = torch.empty(0, device=communicator.transport.on(None).device)

        def traced() -> list[torch.Tensor]:
            outputs = run_traced(plan, [s.to(like.device) for s in shards], like, communicator)
            return outputs if executable.order == "C" else list(map(_in_fortran_order, outputs))

        if tracks:
            return as_result(list(_track(self, traced, *listed(local))))
        with torch.no_grad():
            outputs = traced()
            if out is None:
                return result_of(outputs, executable, rank, is_named(executable, local))
            targets = checked_shards(out, executable, rank, OUTPUTS)
            for target, output in zip(targets, outputs, strict=True):
                target.copy_(output)
        return out if outputs else None

    def _usage(self, tracks: bool) -> Usage:
        loss = "replicated" if self.replicated_loss else "summed"
        return Usage(loss if tracks else None, self.backward_of)

    def with_plan(self, plan: Plan, backward_plan: Plan | None = None) -> "Tracked":
        return self._replace(plan=plan, backward_plan=backward_plan)

    @property
    def ends(self) -> tuple[Layout, Layout]:
        (tensor,) = self.plan.tensors
        return tensor.source.layout, tensor.target.layout

    @property
    def dtypes(self) -> tuple[str, str]:
        (tensor,) = self.plan.tensors
        return tensor.source.dtype, tensor.target.dtype

    @property
    def reduction(self) -> str | None:
        """The reduction that the plan carries out, such as "sum", or None."""
        return next((m.reduce for step in self.plan.steps for m in step.moves if m.reduce), None)

    def plan_between(self, source: Layout, target: Layout, dtype: Any) -> Plan:
        """Plan between two other layouts, with the topology and options of this call's plan."""
        like = self.plan
        options = like.topology, like.objective, like.memory_limit
        return plan(source, target, dtype, *options, order=like.order)


def _in_fortran_order(tensor: torch.Tensor) -> torch.Tensor:
    dims = tuple(reversed(range(tensor.dim())))
    return tensor.permute(dims).contiguous().permute(dims).detach()


class _Execute(torch.autograd.Function):
    """The autograd node of `execute`. An asynchronous run fills its outputs after `forward`."""

    @staticmethod
    def forward(ctx: Any, call: Tracked, outputs: Callable[[], Any], *inputs: torch.Tensor) -> Any:
        ctx.call, ctx.shapes = call, [tensor.shape for tensor in inputs]
        if call.reduction in ("max", "min"):
            ctx.save_for_backward(*inputs)
        return tuple(outputs()) or (inputs[0].new_empty(0),)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        call: Tracked = ctx.call
        op, (source, target) = call.reduction, call.ends
        if (
            op == "product"
            or (op in ("max", "min") and shard_table(target).op)
            or (call.plan.is_adjoint and shard_table(source).op not in (None, "sum"))
        ):
            raise ShardplanError(
                f"Going from {source} to {target} has no gradient; "
                "only a sum, an average, and a fully reduced max or min have one, so "
                "detach the input."
            )
        back = _from_one_loss if call.replicated_loss else _from_all_losses
        shards = listed(back(call, list(gradients)))
        if not shard_table(source).rows_of(call.communicator.rank):
            # The empty result keeps this rank in a second backward pass.
            nothing = shards[0] if shards else gradients[0].new_empty(0)
            return None, None, *(nothing.reshape(shape) for shape in ctx.shapes)
        if op in ("max", "min"):
            shards = [shards[0] * _share_of_extreme(call, ctx.saved_tensors[0])]
        return None, None, *shards


_track: Callable[..., Any] = _Execute.apply


def _from_all_losses(call: Tracked, gradients: list[torch.Tensor]) -> Any:
    """Return the gradient of the sum of all ranks' losses, by running the plan's adjoint.

    A max or min is treated as a sum here, and the caller masks the result.
    """
    linear, (source, target) = call.plan, call.ends
    if call.reduction in ("max", "min"):
        linear = call.plan_between(_summed(source), target, call.dtypes)
    executable = call.communicator.executable(linear)
    executable.adjoint = executable.adjoint or adjoint_of(linear)
    return call.with_plan(executable.adjoint).run(gradients)


def _from_one_loss(call: Tracked, gradients: list[torch.Tensor]) -> Any:
    """Return the gradient of a replicated loss, by redistributing it to the source's layout."""
    if call.backward_plan:
        return call.with_plan(call.backward_plan, call.plan).run(gradients)
    source, target = call.ends
    if not tiles(target):
        raise ShardplanError(
            "A target whose boxes overlap or leave gaps has no replicas of one gradient; "
            "leave out replicated_loss, and each overlap's gradient is summed."
        )
    # Each summand of a mean holds a weighted share of the gradient, so the shares are summed.
    held = with_partial(
        target, tuple(Partial() if _is_mean(p) else Replicate() for p in placements_of(target))
    )
    back, again = call.plan_between(held, _reduced(source), call.dtypes[::-1]), None
    if torch.is_grad_enabled():
        again = call.plan_between(_summed(source), target, call.dtypes)
    shards = call.with_plan(back, again).run(gradients)
    table = shard_table(source)
    if any(map(_is_mean, placements_of(source))):
        for row in table.rows_of(call.communicator.rank):
            summand = table.summand[row]
            shards = shards * float(table.weights[summand] / table.denominator * (summand >= 0))
    return shards


def _is_mean(placement: Placement) -> bool:
    return isinstance(placement, Partial) and placement.op == "avg"


@torch.no_grad()
def _share_of_extreme(call: Tracked, summand: torch.Tensor) -> torch.Tensor:
    """Return this rank's share of each element's gradient. As in torch.amax, ties share evenly."""
    source, _ = call.ends
    whole, counts = _reduced(source), _summed(source)
    extreme = call.with_plan(call.plan_between(source, whole, summand.dtype)).run(summand)
    holds = ((summand == extreme) | summand.isnan()).int()
    ties = call.with_plan(call.plan_between(counts, whole, "int32")).run(holds)
    return cast(torch.Tensor, holds.to(summand.dtype) / ties)


def _summed(layout: Layout) -> Layout:
    return with_partial(layout, (Partial(),) * len(placements_of(layout)))


def _reduced(layout: Layout) -> Layout:
    return with_partial(layout, (Replicate(),) * len(placements_of(layout)))
