"""Runs plans on plain arrays. torch loads only if the caller has loaded it."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

from .executor.arguments import listed
from .executor.execute import carry_out, launch
from .executor.lowering import lowering_of
from .ir.plan import Plan

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def never_compiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Break the graph at this function. torch's own decorator would load the compiler."""

    @wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        torch = sys.modules.get("torch")
        if torch and torch.compiler.is_compiling():
            return cast(Result, torch.compiler.disable(function)(*arguments, **options))
        return function(*arguments, **options)

    return call


@never_compiled
def execute(
    plan: Plan,
    local: Any,
    out: Any = None,
    group: Any = None,
    async_op: bool = False,
    check: bool | None = None,
    *,
    replicated_loss: bool = False,
) -> Any:
    """Run a plan on this rank's tensor or NumPy array, and return its shard of the target.

    Mesh ranks are ranks of `group`: a torch process group or an MPI communicator, by default the
    world. A rank outside the source passes None, one outside the target gets None, and one with
    several boxes uses a list. A plan of many tensors takes and returns {name: shard}. The result is
    written to `out` if that is given. `async_op=True` returns a handle whose `wait()` returns the
    result. Ranks make sure that they have the same plan and fitting shards on a plan's first run,
    or with `check=True` on every run, or with `check=False` never.

    Gradients are those of the sum of all ranks' losses, or with `replicated_loss` those of one
    loss that replicas all compute. For them, an empty tensor that requires grad takes the place
    of None.
    """
    lowering = lowering_of(plan)
    for shard in listed(local):
        if getattr(shard, "requires_grad", False):
            from .autograd import tracked

            return tracked(lowering, local, out, group, async_op, check, replicated_loss)
    return (launch if async_op else carry_out)(lowering, local, out, group, check)
