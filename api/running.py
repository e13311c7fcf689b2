"""Runs plans on plain arrays. torch loads only if the caller has loaded it."""

import sys
from typing import Any

from .executor import Communicator, listed, prepare_run
from .groups import communicator_of, is_device_mesh, watching
from .ir.errors import ShardplanError, brief
from .ir.plan import Plan, check_is_plan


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
    world. With a DeviceMesh they are global ranks, and its groups carry the collectives.

    A rank outside the source passes None, one outside the target gets None, and one with several
    boxes uses a list. A plan of many tensors takes and returns {name: shard}. The result is
    written to `out` if that is given, and in a halo exchange `local` may be its interior.
    `async_op=True` returns a handle whose `wait()` returns the result. Ranks make sure that they
    have the same plan and fitting shards on a plan's first run, or with `check=True` on every run,
    or with `check=False` never.

    Gradients are those of the sum of all ranks' losses, or with `replicated_loss` those of one
    loss that replicas all compute. For them, an empty tensor that requires grad takes the place
    of None.
    """
    torch = sys.modules.get("torch")
    if torch and torch.compiler.is_dynamo_compiling():
        from .execute_in_graph import execute_in_graph

        return execute_in_graph(_execute, local, plan, out, group, async_op, check, replicated_loss)
    return _execute(local, plan, out, group, async_op, check, replicated_loss)


def _execute(
    local: Any,
    plan: Plan,
    out: Any,
    group: Any,
    async_op: bool,
    check: bool | None,
    replicated_loss: bool,
) -> Any:
    if Plan not in type(plan).__mro__:
        with watching(group):
            check_is_plan(plan)
    communicator = communicator_of(group)
    if communicator is None:
        if not isinstance(group, int):  # torch's mark of a rank outside a group
            _check_nothing_is_due(out)
        return None
    if group is not None and local is not None and is_device_mesh(group):
        _check_mesh_takes_part(group, plan, communicator)
    if _is_tracked(local):
        from .pytorch.autograd import Tracked

        return Tracked(plan, communicator, replicated_loss).run(local, out, async_op, check)
    if out is not None and not async_op and communicator.run_again(plan, local, out, check):
        return out
    run = prepare_run(plan, lambda: (local, out), communicator, check, advises=True)
    return run and (run.start(run.result) if async_op else run.complete())


def _check_nothing_is_due(out: Any) -> None:
    """Refuse to leave `out` unwritten, since COMM_NULL may be a communicator that was freed."""
    if any(0 not in getattr(shard, "shape", ()) for shard in listed(out)):
        raise ShardplanError(
            "The communicator is COMM_NULL, so it was freed or this rank is not in it, and out "
            "would not be written; pass a live communicator, or None for out."
        )


def _is_tracked(local: Any) -> bool:
    """Tell whether autograd or a dispatch mode may have to follow a run."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    for shard in listed(local):
        if getattr(shard, "requires_grad", False):
            return True
    return bool(torch._C._len_torch_dispatch_stack())


def _check_mesh_takes_part(mesh: Any, plan: Plan, communicator: Communicator) -> None:
    """Refuse a plan that numbers a slice's ranks from 0, as it would pass the other slices by."""
    executable = communicator.executable(plan)
    if any(executable.shards(communicator.rank)) or mesh.get_coordinate() is None:
        return
    from .pytorch.traced import unwatched

    with unwatched():
        ranks = mesh.mesh.flatten().tolist()
    if set(ranks).isdisjoint(executable.participants):
        raise ShardplanError(
            f"The plan has no rank of the mesh {brief(ranks)}, and with a DeviceMesh ranks are "
            "global; plan on Mesh(shape, ranks=...), or pass the mesh's get_group()."
        )
