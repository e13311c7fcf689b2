"""`execute`, and the lookup of its `group`. Both use torch only if the caller has loaded it."""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, NamedTuple, TypeAlias, overload

from .executor import Communicator, Handle, communicator_for, listed, prepare_run
from .ir.caches import cached
from .ir.errors import ShardplanError, brief
from .ir.plan import Plan, check_is_plan
from .types import Group, Shards

Local: TypeAlias = "Shards | Mapping[str, Shards]"
"""A rank's shards of one tensor, or of each tensor by name for a plan of many."""


class _Call(NamedTuple):
    """The arguments of `execute` besides the arrays."""

    plan: Plan
    group: Any
    async_op: bool
    check: bool | None
    replicated_loss: bool


@overload
def execute(
    plan: Plan,
    local: Local,
    out: Local = None,
    group: Group = None,
    async_op: Literal[False] = False,
    check: bool | None = None,
    *,
    replicated_loss: bool = False,
) -> Local: ...
@overload
def execute(
    plan: Plan,
    local: Local,
    out: Local = None,
    group: Group = None,
    *,
    async_op: Literal[True],
    check: bool | None = None,
    replicated_loss: bool = False,
) -> "Handle[Local] | None": ...
@overload
def execute(
    plan: Plan,
    local: Local,
    out: Local = None,
    group: Group = None,
    async_op: bool = False,
    check: bool | None = None,
    *,
    replicated_loss: bool = False,
) -> "Local | Handle[Local]": ...
def execute(
    plan: Plan,
    local: Local,
    out: Local = None,
    group: Group = None,
    async_op: bool = False,
    check: bool | None = None,
    *,
    replicated_loss: bool = False,
) -> object:
    """Run a plan on this rank's tensor or NumPy array, and return its shard of the target.

    Mesh ranks are ranks of `group`: a torch process group or an MPI communicator, by default the
    world. With a DeviceMesh they are global ranks, and its groups carry the collectives.

    A rank outside the source passes None, one outside the target gets None, and one with several
    boxes uses a list. A plan of many tensors takes and returns {name: shard}. The result is
    written to `out` if that is given, which may share memory with `local` in any way.
    `async_op=True` returns a handle whose `wait()` returns the result. Ranks make sure that they
    have the same plan and fitting shards on a plan's first run, or with `check=True` on every run,
    or with `check=False` never.

    Gradients are those of the sum of all ranks' losses, or with `replicated_loss` those of one
    loss that replicas all compute. For them, an empty tensor that requires grad takes the place
    of None.
    """
    torch = sys.modules.get("torch")
    if not (torch and torch.compiler.is_dynamo_compiling()):
        return _execute(local, out, plan, group, async_op, check, replicated_loss)
    from .pytorch.in_graph import can_compile, execute_in_graph

    if async_op or not can_compile(local, group):
        return torch.compiler.disable(_execute)(
            local, out, plan, group, async_op, check, replicated_loss
        )
    unchecked = _Call(plan, group, False, False, replicated_loss)
    return execute_in_graph(_output_shards, _output_names, local, out, unchecked)


def _execute(
    local: Any,
    out: Any,
    plan: Plan,
    group: Any,
    async_op: bool,
    check: bool | None,
    replicated_loss: bool,
) -> Any:
    if type(plan) is not Plan:
        with watching(group):
            check_is_plan(plan)
    communicator = communicator_of(group)
    if communicator is None:
        if not isinstance(group, int):  # torch's mark of a rank outside a group
            _check_out_is_empty(out)
        return None
    if group is not None and local is not None and is_device_mesh(group):
        _check_mesh_takes_part(group, plan, communicator)
    if sys.modules.get("torch") and _is_tracked(local):
        from .pytorch.autograd import Tracked

        return Tracked(plan, communicator, replicated_loss).run(local, out, async_op, check)
    run = prepare_run(plan, lambda: (local, out), communicator, check, advises=True)
    return run and (run.start(run.result) if async_op else run.complete())


def _output_shards(local: Any, call: _Call) -> list[Any]:
    return listed(_execute(local, None, *call))


def _output_names(plan: Plan, group: Any) -> tuple[str, ...]:
    """Return the name of the tensor that each of this rank's output shards belongs to."""
    communicator = communicator_of(group)
    if communicator is None:
        return ()
    by_tensor = communicator.executable(plan).shards_by_tensor(communicator.rank)
    pairs = zip(plan.tensors, by_tensor, strict=True)
    return tuple(tensor.name for tensor, shards in pairs for _ in shards.outputs)


def _check_out_is_empty(out: Any) -> None:
    """Refuse to leave `out` unwritten, since COMM_NULL may be a communicator that was freed."""
    if any(0 not in getattr(shard, "shape", ()) for shard in listed(out)):
        raise ShardplanError(
            "The communicator is COMM_NULL, so it was freed or this rank is not in it, and out "
            "would not be written; pass a live communicator, or None for out."
        )


def _is_tracked(local: Any) -> bool:
    """Tell whether autograd or a dispatch mode may have to follow a run."""
    if (requires_grad := getattr(local, "requires_grad", None)) is None:
        requires_grad = any(getattr(shard, "requires_grad", False) for shard in listed(local))
    return bool(requires_grad or _dispatch_mode_counter()())


@cached(1)
def _dispatch_mode_counter() -> Callable[[], int]:
    """Import the function once, as an import statement in every run would be slow."""
    from .pytorch.private.dispatch import dispatch_modes

    return dispatch_modes


def _check_mesh_takes_part(mesh: Any, plan: Plan, communicator: Communicator) -> None:
    """Raise if a plan has none of a DeviceMesh's ranks, as when it numbers a submesh from 0."""
    executable = communicator.executable(plan)
    if any(executable.shards(communicator.rank)) or mesh.get_coordinate() is None:
        return
    from .pytorch.dtensor.specs import mesh_of

    ranks = list(mesh_of(mesh).ranks)
    if set(ranks).isdisjoint(executable.participants):
        raise ShardplanError(
            f"The plan has no rank of the mesh {brief(ranks)}, and with a DeviceMesh ranks are "
            "global; plan on Mesh(shape, ranks=...), or pass the mesh's get_group()."
        )


def is_device_mesh(group: Any) -> bool:
    """Tell whether a value is a DeviceMesh, without importing torch."""
    module = sys.modules.get("torch.distributed.device_mesh")
    return module is not None and isinstance(group, module.DeviceMesh)


def communicator_of(group: Any) -> Communicator | None:
    """Return a group's communicator, or None if this process is not in the group.

    A DeviceMesh gives a communicator of all ranks that also uses the mesh's process groups.
    """
    if group is None or not is_device_mesh(group):
        return communicator_for(group)
    from .pytorch.dtensor.mesh_groups import communicator_with

    return communicator_with(group)


def watching(group: Any) -> AbstractContextManager[None]:
    """Record an error in the block as a failed call that all the group's ranks may have begun."""
    try:
        communicator = communicator_of(group)
    except ShardplanError:
        communicator = None
    if communicator is None:
        return nullcontext()
    ranks = group.mesh.flatten().tolist() if is_device_mesh(group) else range(communicator.size)
    return communicator.recording_failures(ranks)
